#include "collectives/channel.h"

#include "base/log.h"

const lks_carrier *lks_carrier_for(lks_device_kind kind) {
    return kind == LKS_DEVICE_CUDA ? lks_cuda_carrier() : lks_cpu_carrier();
}

static lks_team form_team(const lks_channel_setup *setup) {
    lks_team team = {.device = setup->placement->device, .watchdog = setup->world->watchdog};
    MPI_Comm_split(setup->world->all, setup->team, setup->world->rank, &team.comm);
    MPI_Comm_rank(team.comm, &team.rank);
    MPI_Comm_size(team.comm, &team.ranks);
    team.sharers = (int)-lks_ranks_least(team.comm, -setup->placement->sharers);

    MPI_Comm node;
    int neighbours = 0;
    MPI_Comm_split_type(team.comm, MPI_COMM_TYPE_SHARED, team.rank, MPI_INFO_NULL, &node);
    MPI_Comm_size(node, &neighbours);
    MPI_Comm_free(&node);
    team.one_node = neighbours == team.ranks;
    return team;
}

static bool map_peers(lks_channel *channel, const lks_channel_setup *setup, lks_error *why_not) {
    const lks_team *team = &channel->team;
    if (team->ranks == 1) {
        return LKS_FAIL(why_not, "there is one rank");
    }
    if (setup->refuse_peers) {
        return LKS_FAIL(why_not, "%s", setup->refuse_peers);
    }
    if (!team->one_node) {
        return LKS_FAIL(why_not, "the ranks are on several nodes");
    }
    if (team->ranks > LKS_MAX_PEERS) {
        return LKS_FAIL(why_not, "peer memory joins at most %d ranks", LKS_MAX_PEERS);
    }
    channel->peers = (lks_peers){
        .rank = team->rank,
        .ranks = team->ranks,
        /* Ahead of the engine's own limit, since this wait knows which rank is missing. */
        .timeout = 0.8 * setup->stall_timeout,
        .shares_device = team->sharers > 1,
    };
    channel->mapping = channel->carrier->map(team, sizeof(lks_peer_header) + setup->bytes,
                                             &channel->peers, why_not);
    return channel->mapping != NULL;
}

static bool allocate_plain(lks_channel *channel, size_t bytes, lks_error *error) {
    lks_device *device = channel->team.device;
    channel->plain_memory = device->runtime->allocate(device, lks_max((int64_t)bytes, 1), error);
    channel->memory = (lks_arena){.base = channel->plain_memory, .capacity = bytes};
    return lks_ranks_agree(channel->team.comm, channel->plain_memory != NULL, error);
}

bool lks_channel_open(lks_channel *channel, const lks_channel_setup *setup, lks_error *error) {
    *channel = (lks_channel){
        .team = form_team(setup),
        .carrier =
            setup->carrier ? setup->carrier : lks_carrier_for(setup->placement->device->kind),
    };
    if (!map_peers(channel, setup, &channel->why_no_peers)) {
        return allocate_plain(channel, setup->bytes, error);
    }
    channel->memory = (lks_arena){
        .base = channel->peers.blocks[channel->team.rank] + sizeof(lks_peer_header),
        .capacity = setup->bytes,
    };
    return true;
}

static void unmap_peers(lks_channel *channel) {
    if (channel->mapping) {
        channel->carrier->unmap(&channel->team, channel->mapping, &channel->peers);
        channel->mapping = NULL;
    }
}

void lks_channel_close(lks_channel *channel) {
    if (channel->library) {
        channel->carrier->close_library(channel->library);
    }
    unmap_peers(channel);
    channel->team.device->runtime->release(channel->team.device, channel->plain_memory);
    MPI_Comm_free(&channel->team.comm);
}

bool lks_channel_open_library(lks_channel *channel, lks_error *error) {
    if (!channel->library) {
        channel->library = channel->carrier->open_library(&channel->team, error);
    }
    return channel->library != NULL;
}

lks_bf16 *lks_channel_take_inbox(lks_channel *channel, size_t bytes) {
    lks_bf16 *inbox = lks_arena_take(&channel->memory, bytes);
    if (channel->carrier->empty_inbox) {
        channel->carrier->empty_inbox(channel->team.device, inbox, bytes);
    }
    return inbox;
}

bool lks_channel_drop_peers(lks_channel *channel, const lks_error *fault, lks_error *error) {
    if (channel->team.rank == 0) {
        lks_log("warning: %s failed its self-test (%s); falling back to %s",
                channel->carrier->peer_name, fault->message, channel->carrier->library_name);
    }
    lks_error_set(&channel->why_no_peers, "peer memory failed its self-test");
    unmap_peers(channel);
    return allocate_plain(channel, channel->memory.capacity, error);
}

bool lks_channel_healthy(const lks_channel *channel, lks_error *error) {
    if (!channel->mapping || *channel->peers.missing == 0) {
        return true;
    }
    MPI_Group team;
    MPI_Group world;
    int peer = (int)*channel->peers.missing - 1;
    int rank = 0;
    MPI_Comm_group(channel->team.comm, &team);
    MPI_Comm_group(MPI_COMM_WORLD, &world);
    MPI_Group_translate_ranks(team, 1, &peer, world, &rank);
    MPI_Group_free(&team);
    MPI_Group_free(&world);
    return LKS_FAIL(error,
                    "rank %d did not arrive at a collective within %.3g s; it has stopped or hangs "
                    "(--stall-timeout sets the limit)",
                    rank, channel->peers.timeout);
}
