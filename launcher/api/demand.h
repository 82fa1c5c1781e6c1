/* The fields that constrain an answer: `response_format`, `structured_outputs` and `tool_choice`.
 */
#pragma once

#include "launcher/api/fields.h"
#include "launcher/api/request.h"

/* Sets the request's language, if they demand one. Its prompts must have been read. */
bool lks_demand_read(const lks_api *api, const lks_fields *fields, lks_request *request);
