/* lockstep serve: answers OpenAI's HTTP API. */
#include "launcher/commands.h"
#include "launcher/http/server.h"

int lks_command_serve(const lks_options *options) {
    return lks_service_run(&lks_http_service, options);
}
