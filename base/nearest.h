/* Finds the name that a mistyped one was meant to be. Start from `{.typed = name}`, offer every
 * known name, and read `best`. */
#pragma once

typedef struct {
    const char *typed;
    const char *best; /* NULL while no offered name is close enough to suggest */
    int distance;     /* of `best` */
} lks_nearest;

/* Keeps `name`, without copying it, if it is the closest so far. Distance counts insertions,
 * deletions, replacements and swaps of neighbours; case is ignored, and '-' equals '_'. */
void lks_nearest_offer(lks_nearest *nearest, const char *name);
