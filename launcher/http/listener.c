#include "launcher/http/listener.h"

#include <errno.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

/* Returns -1 with errno set if it cannot. Accepted sockets inherit TCP_NODELAY, without which a
 * token could wait for the acknowledgement of the one before. */
static int listen_at(const struct addrinfo *address) {
    int on = 1;
    int descriptor = socket(address->ai_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (descriptor < 0) {
        return -1;
    }
    if (setsockopt(descriptor, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on) != 0 ||
        setsockopt(descriptor, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on) != 0 ||
        bind(descriptor, address->ai_addr, address->ai_addrlen) != 0 ||
        listen(descriptor, SOMAXCONN) != 0) {
        int cause = errno;
        close(descriptor);
        errno = cause;
        return -1;
    }
    return descriptor;
}

static void spell_url(const char *host, lks_listener *listener) {
    struct sockaddr_storage address;
    socklen_t length = sizeof address;
    char port[NI_MAXSERV] = "";
    getsockname(listener->socket, (struct sockaddr *)&address, &length);
    getnameinfo((struct sockaddr *)&address, length, NULL, 0, port, sizeof port, NI_NUMERICSERV);
    snprintf(listener->url, sizeof listener->url,
             strchr(host, ':') ? "http://[%.255s]:%s" : "http://%.255s:%s", host, port);
}

static void allow_many_descriptors(void) {
    struct rlimit limit;
    if (getrlimit(RLIMIT_NOFILE, &limit) == 0) {
        limit.rlim_cur = limit.rlim_max;
        setrlimit(RLIMIT_NOFILE, &limit);
    }
}

bool lks_listener_open(const char *host, int port, lks_listener *listener, lks_error *error) {
    char service[16];
    snprintf(service, sizeof service, "%d", port);
    struct addrinfo hints = {.ai_socktype = SOCK_STREAM, .ai_flags = AI_NUMERICSERV};
    struct addrinfo *addresses = NULL;
    int failure = getaddrinfo(host, service, &hints, &addresses);
    if (failure) {
        return LKS_FAIL(error, "--host %s: %s", host, gai_strerror(failure));
    }
    int cause = 0;
    listener->socket = -1;
    for (const struct addrinfo *address = addresses;
         address && listener->socket < 0 && cause != EADDRINUSE; address = address->ai_next) {
        listener->socket = listen_at(address);
        cause = errno;
    }
    freeaddrinfo(addresses);
    if (listener->socket < 0) {
        return LKS_FAIL(error,
                        "cannot listen on port %d of %s: %s; choose another --port or --host", port,
                        host, strerror(cause));
    }
    spell_url(host, listener);
    allow_many_descriptors();
    return true;
}
