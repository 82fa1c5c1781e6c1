/* Peer memory between GPUs, through CUDA IPC; collectives/carrier.h says what the calls do. */
#pragma once

#include "collectives/carrier.h"

lks_mapping *lks_ipc_map(const lks_team *team, size_t bytes, lks_peers *peers, lks_error *error);
void lks_ipc_unmap(const lks_team *team, lks_mapping *mapping, lks_peers *peers);
