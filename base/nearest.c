#include "base/nearest.h"

#include <ctype.h>
#include <string.h>

#include "base/numbers.h"

enum {
    LONGEST_NAME = 63,
    SHORTEST_PART = 4,
};

static int fold(char c) {
    return c == '_' ? '-' : tolower((unsigned char)c);
}

static int edit_distance(const char *a, int a_length, const char *b, int b_length) {
    int cost[LONGEST_NAME + 1][LONGEST_NAME + 1] = {{0}};
    for (int i = 0; i <= a_length; i++) {
        for (int j = 0; j <= b_length; j++) {
            if (i == 0 || j == 0) {
                cost[i][j] = i + j;
                continue;
            }
            int64_t best = lks_min(cost[i - 1][j], cost[i][j - 1]) + 1;
            best = lks_min(best, cost[i - 1][j - 1] + (fold(a[i - 1]) != fold(b[j - 1])));
            if (i > 1 && j > 1 && fold(a[i - 1]) == fold(b[j - 2]) &&
                fold(a[i - 2]) == fold(b[j - 1])) {
                best = lks_min(best, cost[i - 2][j - 2] + 1);
            }
            cost[i][j] = (int)best;
        }
    }
    return cost[a_length][b_length];
}

void lks_nearest_offer(lks_nearest *nearest, const char *name) {
    int typed_length = (int)strnlen(nearest->typed, LONGEST_NAME + 1);
    int name_length = (int)strnlen(name, LONGEST_NAME + 1);
    if (typed_length > LONGEST_NAME || name_length > LONGEST_NAME) {
        return;
    }
    int distance = edit_distance(nearest->typed, typed_length, name, name_length);
    /* A name is close when a third of it at most differs, or when a part of it was typed. */
    int close = distance <= lks_max(1, lks_max(typed_length, name_length) / 3) ||
                (typed_length >= SHORTEST_PART && strstr(name, nearest->typed));
    if (close && (!nearest->best || distance < nearest->distance)) {
        nearest->best = name;
        nearest->distance = distance;
    }
}
