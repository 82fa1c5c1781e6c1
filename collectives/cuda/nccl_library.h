/* Collectives on GPU memory through NCCL; collectives/carrier.h says what the calls do. */
#pragma once

#include "collectives/carrier.h"

lks_library *lks_nccl_open(const lks_team *team, lks_error *error);
void lks_nccl_close(lks_library *library);
void lks_nccl_sum(lks_library *library, lks_bf16 *values, size_t count);
void lks_nccl_exchange(lks_library *library, const lks_parcel *sent, const lks_parcel *received);
