/* Which fields a body may have, so that none that matters is ever ignored. */
#pragma once

#include "launcher/api/fields.h"

/* Refuses a field that is unknown, belongs to the other route, or asks for something that is not
 * supported. The values of supported fields are checked where they are read. */
bool lks_field_names_check(const lks_fields *fields, bool chat);

/* Whether `name` is a field that can change an answer. */
bool lks_field_matters(const char *name);
