/* The socket that a server listens on. */
#pragma once

#include "base/error.h"

typedef struct {
    int socket; /* non-blocking */
    char url[320];
} lks_listener;

/* A port of 0 takes any free one. Clients can connect from now on, and wait until they are
 * accepted. Since each needs a descriptor, this also raises the process's limit as far as it may.
 */
bool lks_listener_open(const char *host, int port, lks_listener *listener, lks_error *error);
