/* Takes the place of collectives/cuda/ in a build made without the CUDA toolkit, where no CUDA
 * device can be opened. */
#include "collectives/carrier.h"

const lks_carrier *lks_cuda_carrier(void) {
    return NULL;
}
