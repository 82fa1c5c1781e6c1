/* NFC, NFD, NFKC and NFKD. */
#pragma once

#include "launcher/text/tokens/characters.h"

typedef struct {
    bool composed, compatibility;
} lks_normal_form;

/* Appends `text` in that form to `normalized`. */
void lks_normalize(lks_normal_form form, lks_span text, lks_buffer *normalized);
