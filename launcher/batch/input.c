#include "launcher/batch/input.h"

#include <inttypes.h>
#include <string.h>
#include <sys/stat.h>

#include "base/memory.h"

struct lks_input {
    const char *name;
    lks_batch_part shard;
    lks_decoder *decoder;
    lks_records *records;
    int64_t position, taken;
    lks_digest digest;
    lks_digest_set ids;
    LKS_ARRAY(int64_t) id_lines; /* where each of `ids` was first used */
};

lks_call lks_entry_call(const lks_entry *entry) {
    return (lks_call){
        .route = entry->envelope.route,
        .body = entry->envelope.body,
        .key = entry->envelope.custom_id.data,
        .key_length = entry->envelope.custom_id.length,
    };
}

void lks_entry_free(lks_entry *entry) {
    lks_buffer_free(&entry->envelope.custom_id);
    json_decref(entry->envelope.body);
    entry->envelope.body = NULL;
}

lks_input *lks_input_open(const char *path, lks_batch_part shard, lks_error *error) {
    lks_decoder *decoder = lks_decoder_open(path, error);
    if (!decoder) {
        return NULL;
    }
    lks_input *input = LKS_NEW(lks_input, 1);
    *input = (lks_input){
        .name = lks_decoder_name(path),
        .shard = shard,
        .decoder = decoder,
        .records = lks_records_create(decoder),
    };
    return input;
}

void lks_input_close(lks_input *input) {
    if (!input) {
        return;
    }
    lks_records_destroy(input->records);
    lks_decoder_close(input->decoder);
    lks_digest_set_free(&input->ids);
    free(input->id_lines.items);
    free(input);
}

void lks_input_interrupt(lks_input *input) {
    lks_decoder_interrupt(input->decoder);
}

lks_digest lks_input_digest(const lks_input *input) {
    return input->digest;
}

static lks_read_status next_record(lks_input *input, lks_record *record, lks_error *error) {
    lks_read_status status = lks_records_next(input->records, record, error);
    if (status == LKS_READ_ENDED && input->position == 0) {
        lks_error_set(error, "%s is empty: it holds no requests", input->name);
        return LKS_READ_FAILED;
    }
    input->position += status == LKS_READ_ONE;
    return status;
}

static bool in_shard(const lks_input *input) {
    return lks_shard_taking(input->position, input->shard.count) == input->shard.index;
}

/* Gives the entry its default id, and refuses an id that is taken. A record that could not be read
 * takes none, so that the position that stands in for its id never costs a good request its own. */
static void settle_id(lks_input *input, lks_entry *entry) {
    lks_envelope *envelope = &entry->envelope;
    bool given = envelope->custom_id.data != NULL;
    if (!given) {
        lks_buffer_format(&envelope->custom_id, "%" PRId64, input->position);
    }
    if (envelope->refusal.code) {
        return;
    }
    lks_digest id = lks_digest_of(envelope->custom_id.data, envelope->custom_id.length);
    int64_t first = lks_digest_set_find(&input->ids, id);
    if (first < 0) {
        lks_digest_set_add(&input->ids, id);
        LKS_PUSH(&input->id_lines, entry->line);
        return;
    }
    json_decref(envelope->body);
    envelope->body = NULL;
    envelope->refusal.code = "duplicate_custom_id";
    lks_error_set(&envelope->refusal.error,
                  "duplicate custom_id%s: line %" PRId64 " already has \"%s\"",
                  given ? "" : " (a request without one gets its position)",
                  input->id_lines.items[first], envelope->custom_id.data);
}

lks_read_status lks_input_next(lks_input *input, lks_entry *entry, lks_error *error) {
    for (;;) {
        lks_record record;
        lks_read_status status = next_record(input, &record, error);
        if (status != LKS_READ_ONE) {
            return status;
        }
        input->digest = lks_digest_extend(input->digest, record.text, record.length);
        /* Other shards' records are opened too: all shards must agree on what is a duplicate. */
        *entry = (lks_entry){.index = input->taken, .line = record.line, .bytes = record.length};
        lks_envelope_open(&record, &entry->envelope);
        settle_id(input, entry);
        if (in_shard(input)) {
            input->taken++;
            return LKS_READ_ONE;
        }
        lks_entry_free(entry);
    }
}

bool lks_input_count(const char *path, lks_batch_part shard, int64_t *count, lks_error *error) {
    struct stat file;
    if (strcmp(path, "-") == 0 ||
        (stat(path, &file) == 0 && !S_ISREG(file.st_mode) && !S_ISDIR(file.st_mode))) {
        *count = -1;
        return true;
    }
    lks_input *input = lks_input_open(path, shard, error);
    if (!input) {
        return false;
    }
    lks_record record;
    lks_read_status status = next_record(input, &record, error);
    for (*count = 0; status == LKS_READ_ONE; status = next_record(input, &record, error)) {
        *count += in_shard(input);
    }
    lks_input_close(input);
    return status == LKS_READ_ENDED;
}
