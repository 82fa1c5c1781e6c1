/* Has the HDF5 library lay out a model file: every dataset described and given its place, and none
 * of them filled. This is the only code that calls the library. */
#pragma once

#include "weights/model_format.h"

/* Makes `path` such a file. Sets the offsets in `index`, and the extents of the index and of the
 * checksums in `header`. */
bool lks_hdf5_skeleton_write(const char *path, lks_model_index *index, lks_model_header *header,
                             lks_error *error);
