#include "kernels/trace/records.h"

#include "base/memory.h"

enum {
    MOST_CLASSES = 512, /* of a definition */
    MOST_EXAMPLE_BYTES = 4 << 20,
    MOST_BYTES = 128 << 20, /* half of it for examples */
};

lks_buffer *lks_snapshot_add(lks_snapshot *snapshot, const char *name) {
    snapshot->tensors[snapshot->count].name = name;
    return &snapshot->tensors[snapshot->count++].values;
}

const lks_buffer *lks_snapshot_find(const lks_snapshot *snapshot, const char *name) {
    for (int i = 0; i < snapshot->count; i++) {
        if (strcmp(snapshot->tensors[i].name, name) == 0) {
            return &snapshot->tensors[i].values;
        }
    }
    return NULL;
}

void lks_snapshot_free(lks_snapshot *snapshot) {
    for (int i = 0; i < snapshot->count; i++) {
        lks_buffer_free(&snapshot->tensors[i].values);
    }
    snapshot->count = 0;
}

lks_record *lks_record_of(lks_records *records, const lks_definition *definition) {
    if (definition->form == LKS_FORM_NONE) {
        return NULL;
    }
    for (size_t i = 0; i < records->all.count; i++) {
        if (lks_same_definition(&records->all.items[i]->definition, definition)) {
            return records->all.items[i];
        }
    }
    lks_record *record = LKS_NEW(lks_record, 1);
    record->definition = *definition;
    record->name = lks_name_definition(definition);
    LKS_PUSH(&records->all, record);
    return record;
}

bool lks_record_count(lks_record *record, lks_call_class class) {
    for (size_t i = 0; i < record->workloads.count; i++) {
        lks_workload *workload = &record->workloads.items[i];
        if (workload->class.tokens == class.tokens && workload->class.pages == class.pages) {
            workload->calls++;
            return true;
        }
    }
    return false;
}

bool lks_record_wants_example(const lks_records *records, const lks_record *record,
                              lks_shape shape) {
    return record->example.count == 0 && records->bytes < MOST_BYTES / 2 &&
           lks_list_operands(&record->definition, shape).bytes <= MOST_EXAMPLE_BYTES;
}

/* A new class takes the place of the rarest, so that one which comes late can still be counted. */
static lks_workload *find_room(lks_record *record) {
    if (record->workloads.count < MOST_CLASSES) {
        LKS_PUSH(&record->workloads, (lks_workload){0});
        return &record->workloads.items[record->workloads.count - 1];
    }
    lks_workload *rarest = record->workloads.items;
    for (size_t i = 1; i < record->workloads.count; i++) {
        rarest =
            record->workloads.items[i].calls < rarest->calls ? &record->workloads.items[i] : rarest;
    }
    lks_snapshot_free(&rarest->first);
    return rarest;
}

void lks_record_add_workload(lks_records *records, lks_record *record, lks_call_class class,
                             const lks_snapshot *snapshot) {
    lks_operands operands = lks_list_operands(&record->definition, snapshot->shape);
    lks_snapshot traced = {.shape = snapshot->shape};
    size_t bytes = 0;
    for (const lks_operand *operand = operands.items; operand->name; operand++) {
        if (operand->role == LKS_OPERAND_TRACED) {
            const lks_buffer *values = lks_snapshot_find(snapshot, operand->name);
            lks_buffer_append(lks_snapshot_add(&traced, operand->name), values->data,
                              values->length);
            bytes += values->length;
        }
    }
    if (bytes > 0 && records->bytes + bytes > MOST_BYTES) {
        lks_snapshot_free(&traced);
        return;
    }
    records->bytes += bytes;
    *find_room(record) = (lks_workload){.class = class, .calls = 1, .first = traced};
}

void lks_records_free(lks_records *records) {
    for (size_t i = 0; i < records->all.count; i++) {
        lks_record *record = records->all.items[i];
        for (size_t w = 0; w < record->workloads.count; w++) {
            lks_snapshot_free(&record->workloads.items[w].first);
        }
        lks_snapshot_free(&record->example);
        free(record->workloads.items);
        free(record);
    }
    free(records->all.items);
}
