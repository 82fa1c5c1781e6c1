/* A batch job on rank 0: a file of requests as the pipeline's source, and a file of results as its
 * sink. Opening it claims the output without changing it. Running it answers the requests, writes
 * the results and the manifest, and tells the user how it went. */
#pragma once

#include "launcher/service.h"

extern const lks_service lks_batch_job;
