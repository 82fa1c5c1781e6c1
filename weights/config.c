#include "weights/config.h"

#include <float.h>
#include <math.h>
#include <stdarg.h>
#include <string.h>

#include "base/byte_order_mark.h"
#include "base/log.h"
#include "base/memory.h"

struct lks_config_file {
    const char *name;
    json_t *root;
    bool failed;
    lks_error error;
};

json_t *lks_config_parse(const lks_buffer *text, const char *name, lks_error *error) {
    size_t mark = lks_byte_order_mark_bytes(text->data, text->length);
    json_error_t problem;
    json_t *root = json_loadb(text->data + mark, text->length - mark,
                              JSON_DECODE_INT_AS_REAL | JSON_ALLOW_NUL, &problem);
    if (!root) {
        lks_error_set(error, "%s is not valid JSON: line %d: %s", name, problem.line, problem.text);
        return NULL;
    }
    if (!json_is_object(root)) {
        lks_error_set(error, "%s is not a JSON object", name);
        json_decref(root);
        return NULL;
    }
    return root;
}

bool lks_config_open(const lks_buffer *text, const char *name, lks_config *config,
                     lks_error *error) {
    json_t *root = lks_config_parse(text, name, error);
    if (!root) {
        return false;
    }
    *config = (lks_config){.file = LKS_NEW(lks_config_file, 1), .object = root};
    *config->file = (lks_config_file){.name = name, .root = root};
    return true;
}

bool lks_config_close(lks_config config, lks_error *error) {
    lks_config_file *file = config.file;
    bool ok = !file->failed || LKS_FAIL(error, "%s: %s", file->name, file->error.message);
    json_decref(file->root);
    free(file);
    return ok;
}

void lks_config_refuse(lks_config config, const char *format, ...) {
    if (config.file->failed) {
        return;
    }
    char message[2 * sizeof(lks_error)]; /* so that lks_error_set does any cutting */
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    lks_error_set(&config.file->error, "%s", message);
    config.file->failed = true;
}

static json_t *find(lks_config config, const char *key) {
    json_t *value = json_object_get(config.object, key);
    return json_is_null(value) ? NULL : value;
}

static void expected(lks_config config, const char *key, const char *what) {
    json_t *value = find(config, key);
    char *found = json_is_number(value) ? lks_format("%.15g", json_number_value(value))
                                        : json_dumps(value, JSON_ENCODE_ANY | JSON_ENSURE_ASCII);
    lks_config_refuse(config, "%s%s%s must be %s, but is %.80s", config.key ? config.key : "",
                      config.key ? "." : "", key, what, found ? found : "missing");
    free(found);
}

bool lks_config_has(lks_config config, const char *key) {
    return find(config, key) != NULL;
}

bool lks_config_is_null(lks_config config, const char *key) {
    return json_is_null(json_object_get(config.object, key));
}

lks_config lks_config_section(lks_config config, const char *key) {
    json_t *value = find(config, key);
    if (value && !json_is_object(value)) {
        expected(config, key, "an object");
    }
    json_t *object = json_object_size(value) ? value : NULL;
    return (lks_config){.file = config.file, .object = object, .key = key};
}

bool lks_config_flag(lks_config config, const char *key, bool fallback) {
    json_t *value = find(config, key);
    if (value && !json_is_boolean(value)) {
        expected(config, key, "true or false");
    }
    return value ? json_is_true(value) : fallback;
}

const char *lks_config_string(lks_config config, const char *key, const char *fallback) {
    json_t *value = find(config, key);
    if (value && !json_is_string(value)) {
        expected(config, key, "a string");
    }
    return json_is_string(value) ? json_string_value(value) : fallback;
}

/* NaN, which fails every range check, for what is not a number. */
static double number(lks_config config, const char *key, double fallback) {
    json_t *value = find(config, key);
    if (!value) {
        return fallback;
    }
    return json_is_number(value) ? json_number_value(value) : NAN;
}

int lks_config_integer(lks_config config, const char *key, int fallback, int least, int most) {
    double value = number(config, key, fallback);
    if (value >= least && value <= most && value == floor(value)) {
        return (int)value;
    }
    char *what =
        lks_format("a whole number from %s to %s", lks_count(least).text, lks_count(most).text);
    expected(config, key, what);
    free(what);
    return least;
}

double lks_config_positive(lks_config config, const char *key, double fallback) {
    double value = number(config, key, fallback);
    if (value >= FLT_MIN && value <= FLT_MAX) {
        return value;
    }
    expected(config, key, "a positive number");
    return 1;
}

bool lks_config_lists(lks_config config, const char *key, int value) {
    json_t *list = find(config, key);
    bool valid = !list || json_is_array(list), found = false;
    for (size_t i = 0; valid && i < json_array_size(list); i++) {
        valid = json_is_number(json_array_get(list, i));
        found = found || json_number_value(json_array_get(list, i)) == value;
    }
    if (!valid) {
        expected(config, key, "a list of numbers");
    }
    return found;
}

int lks_config_numbers(lks_config config, const char *key, double *numbers, int most) {
    json_t *list = find(config, key);
    size_t count = json_array_size(list);
    bool valid = (!list || json_is_array(list)) && count <= (size_t)most;
    for (size_t i = 0; valid && i < count; i++) {
        valid = json_is_number(json_array_get(list, i));
        numbers[i] = json_number_value(json_array_get(list, i));
    }
    if (!valid) {
        char *what = lks_format("a list of at most %d numbers", most);
        expected(config, key, what);
        free(what);
    }
    return valid ? (int)count : 0;
}

int lks_config_length(lks_config config, const char *key) {
    json_t *value = find(config, key);
    if (value && !json_is_array(value)) {
        expected(config, key, "a list of strings");
    }
    return (int)json_array_size(value);
}

const char *lks_config_item(lks_config config, const char *key, int index) {
    const char *item = json_string_value(json_array_get(find(config, key), (size_t)index));
    if (!item) {
        expected(config, key, "a list of strings");
    }
    return item ? item : "";
}
