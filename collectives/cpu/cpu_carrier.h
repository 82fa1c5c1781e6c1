/* The parts of the CPU's carrier; collectives/carrier.h says what they do. */
#pragma once

#include "collectives/carrier.h"

lks_mapping *lks_window_map(const lks_team *team, size_t bytes, lks_peers *peers, lks_error *error);
void lks_window_unmap(const lks_team *team, lks_mapping *mapping, lks_peers *peers);

/* Returns once every rank has called it, and then shows each the others' earlier writes. */
void lks_window_barrier(const lks_peers *peers);

void lks_cpu_one_shot(lks_device *device, const lks_peers *peers,
                      const lks_peer_allreduce_args *args);
void lks_cpu_two_shot(lks_device *device, const lks_peers *peers,
                      const lks_peer_allreduce_args *args);
void lks_cpu_push(lks_device *device, const lks_peers *peers, const lks_push_args *args);
void lks_cpu_dispatch(lks_device *device, const lks_peers *peers, const lks_all2all_args *args);
void lks_cpu_combine(lks_device *device, const lks_peers *peers, const lks_all2all_args *args);

lks_library *lks_mpi_open(const lks_team *team, lks_error *error);
void lks_mpi_close(lks_library *library);
void lks_mpi_sum(lks_library *library, lks_bf16 *values, size_t count);
void lks_mpi_exchange(lks_library *library, const lks_parcel *sent, const lks_parcel *received);
