/* driver_cores FOLDER moves near the device with that sysfs folder, and prints its cores. */
#include <sched.h>
#include <stdio.h>

#include "collectives/cores.h"

int main(int count, char **words) {
    if (count != 2) {
        return 2;
    }
    lks_cores_move_near(words[1]);
    cpu_set_t cores;
    sched_getaffinity(0, sizeof cores, &cores);
    for (int core = 0; core < CPU_SETSIZE; core++) {
        if (CPU_ISSET(core, &cores)) {
            printf("%d\n", core);
        }
    }
    return 0;
}
