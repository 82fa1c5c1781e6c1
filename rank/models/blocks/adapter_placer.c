/* Adapters are split as the matrix that they change is. Where that is by rows, every rank has all
 * of A and its rows of B. Where it is by columns, a rank has its columns of A and all of B, and the
 * allreduce that follows adds the adapter's terms with the model's. */
#include <assert.h>

#include "rank/models/blocks/placer.h"

/* Neighbouring parts of a stack that come from one tensor, and so from one module. */
typedef struct {
    const lks_part *parts;
    int count;
    lks_tensor_spec spec;
} module_rows;

static int find_modules(const lks_placer *placer, const lks_part *parts, int count,
                        module_rows *modules, lks_range *outputs) {
    int found = 0;
    for (int first = 0, end = 0; first < count; first = end) {
        while (end < count && parts[end].role == parts[first].role) {
            end++;
        }
        module_rows rows = {.parts = parts + first, .count = end - first};
        lks_tensor_id id = {.role = parts[first].role, .layer = placer->layer};
        if (lks_role_is_adaptable(id.role) &&
            lks_architecture_tensor(placer->model->architecture, id, &rows.spec)) {
            assert(found < LKS_MAX_ADAPTED_PARTS);
            outputs[found] = (lks_range){lks_stack_height(parts, first),
                                         lks_stack_height(rows.parts, rows.count)};
            modules[found++] = rows;
        }
    }
    return found;
}

static void add_piece(lks_placer *placer, lks_adapter_piece piece) {
    if (piece.slice.rows.count > 0 && piece.slice.columns.count > 0) {
        LKS_PUSH(&placer->model->adapters.pieces, piece);
    }
}

static int padded_rank(const lks_adapter_module *module) {
    return module && module->scale != 0 ? (int)lks_round_up(module->rank, LKS_ADAPTER_RANK_UNIT)
                                        : 0;
}

static lks_bf16 *place_b(lks_placer *placer, const lks_adapter_module *module,
                         const module_rows *rows) {
    lks_matrix b =
        lks_new_matrices(placer, (lks_tensor_format){0}, 1,
                         lks_stack_height(rows->parts, rows->count), padded_rank(module));
    for (int i = 0; i < rows->count; i++) {
        lks_slice slice = {rows->parts[i].outputs, {0, module->rank}};
        add_piece(placer,
                  (lks_adapter_piece){module->b, slice, b, lks_stack_height(rows->parts, i)});
    }
    return b.data;
}

/* `columns` is the count of `inputs` once they are padded. */
static lks_lora place_lora(lks_placer *placer, const lks_adapter *adapter, const module_rows *rows,
                           int count, lks_range inputs, int columns) {
    const lks_adapter_module *modules[LKS_MAX_ADAPTED_PARTS];
    lks_lora lora = {0};
    for (int i = 0; i < count; i++) {
        modules[i] = lks_adapter_find(adapter, rows[i].spec.name);
        lora.parts[i] = (lks_lora_part){.first_rank = lora.rank, .rank = padded_rank(modules[i])};
        lora.rank += lora.parts[i].rank;
    }
    if (lora.rank == 0) {
        return lora;
    }
    lks_matrix a = lks_new_matrices(placer, (lks_tensor_format){0}, 1, lora.rank, columns);
    lora.a = a.data;
    for (int i = 0; i < count; i++) {
        lks_lora_part *part = &lora.parts[i];
        if (part->rank > 0) {
            lks_slice slice = {{0, modules[i]->rank}, inputs};
            add_piece(placer, (lks_adapter_piece){modules[i]->a, slice, a, part->first_rank});
            part->b = place_b(placer, modules[i], &rows[i]);
            part->scale = modules[i]->scale;
        }
    }
    return lora;
}

void lks_place_adapters(lks_placer *placer, lks_projection *projection, const lks_part *parts,
                        int count, lks_range inputs) {
    const lks_adapters *adapters = &placer->model->architecture->adapters;
    lks_adapted_stack *stack = &projection->adapters;
    module_rows rows[LKS_MAX_ADAPTED_PARTS];
    stack->part_count =
        adapters->count ? find_modules(placer, parts, count, rows, stack->parts) : 0;
    if (stack->part_count == 0) {
        return;
    }
    stack->loras = LKS_TAKE(placer->memory, lks_lora, adapters->count + 1);
    for (size_t i = 0; i < adapters->count; i++) {
        lks_lora lora = place_lora(placer, &adapters->items[i], rows, stack->part_count, inputs,
                                   projection->weight.columns);
        LKS_PUSH(&placer->model->adapters.entries,
                 ((lks_adapter_entry){stack->loras + 1 + i, lora}));
        stack->most_rank = (int)lks_max(stack->most_rank, lora.rank);
    }
    if (stack->most_rank > 0) {
        projection->base_input = projection->input;
        projection->input = (lks_scaling){.kind = LKS_QUANTISE_NONE};
    }
}
