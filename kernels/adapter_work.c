#include "kernels/adapter_work.h"

#include "base/memory.h"

/* Each adapter's first token starts a tile, and so does every tile's worth of the others. */
int lks_adapter_tiles_limit(int tokens, int adapters) {
    int firsts = (int)lks_min(tokens, adapters + 1);
    return firsts + (tokens - firsts) / lks_adapter_tile_tokens(tokens);
}

/* `places` has each adapter's next place among the rows of all tiles. */
static void place_tokens(lks_adapter_tile *tiles, int size, int *places, int adapter,
                         lks_range rows) {
    for (int row = rows.first; row < rows.first + rows.count; row++) {
        lks_adapter_tile *tile = &tiles[places[adapter]++ / size];
        tile->adapter = adapter;
        tile->rows[tile->tokens++] = row;
    }
}

int lks_plan_adapter_tiles(const lks_adapter_step *step, lks_adapter_tile *tiles) {
    int size = lks_adapter_tile_tokens(step->tokens);
    int *places = LKS_NEW(int, step->adapters + 1);
    int padding = step->tokens;
    for (int i = 0; i < step->chunk_count; i++) {
        places[step->chunk_adapters[i]] += step->chunks[i].tokens;
        padding -= step->chunks[i].tokens;
    }
    places[0] += padding;
    int count = 0;
    for (int adapter = step->adapters; adapter >= 0; adapter--) { /* the least work goes last */
        int tokens = places[adapter];
        places[adapter] = count * size;
        count += (int)lks_divide_up(tokens, size);
    }
    memset(tiles, 0, sizeof *tiles * count);
    int row = 0;
    for (int i = 0; i < step->chunk_count; row += step->chunks[i++].tokens) {
        place_tokens(tiles, size, places, step->chunk_adapters[i],
                     (lks_range){row, step->chunks[i].tokens});
    }
    place_tokens(tiles, size, places, 0, (lks_range){row, padding});
    free(places);
    return count;
}
