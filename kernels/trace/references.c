#include "kernels/trace/references.h"

#include "base/array.h"

/* Each body follows `def run(...)`, where these are None unless the definition has them. */
static const char *const OPTIONAL_INPUTS[LKS_FORMS][2] = {
    [LKS_FORM_NORM] = {"residual"},
    [LKS_FORM_GEMM] = {"bias"},
    [LKS_FORM_DECODE] = {"sinks"},
    [LKS_FORM_PREFILL] = {"sinks"},
    [LKS_FORM_SAMPLING] = {"top_k", "top_p"},
    [LKS_FORM_MOE] = {"gemm1_bias", "gemm2_bias"},
};

static const char NORM[] = "    x = hidden_states.float()\n"
                           "    if residual is not None:\n"
                           "        x = x + residual.float()\n"
                           "    scale = torch.rsqrt(x.square().mean(-1, keepdim=True) + EPSILON)\n"
                           "    return (x * scale * (OFFSET + weight.float())).bfloat16()\n";

static const char GEMM[] = "    return F.linear(A.to(DTYPE), B.to(DTYPE), bias)\n";

static const char ATTENTION[] =
    "    group = q.shape[1] // k_cache.shape[2]\n"
    "    output = torch.empty_like(q)\n"
    "    lse = torch.empty(q.shape[:2], dtype=torch.float32, device=q.device)\n"
    "    page_ends = kv_indptr.tolist()\n"
    "    for i, last in enumerate(kv_last_page_len.tolist()):\n"
    "        pages = kv_indices[page_ends[i] : page_ends[i + 1]].long()\n"
    "        length = (len(pages) - 1) * k_cache.shape[1] + last\n"
    "        k, v = (cache[pages].flatten(0, 1)[:length].float() for cache in (k_cache, v_cache))\n"
    "        for first in range(row_ends[i], row_ends[i + 1], 256):\n"
    "            end = min(first + 256, row_ends[i + 1])\n"
    "            queries = q[first:end].float().unflatten(1, (-1, group))\n"
    "            scores = torch.einsum(\"qhgd,khd->qhgk\", queries, k).flatten(1, 2) * sm_scale\n"
    "            positions = torch.arange(first, end, device=q.device) + length - row_ends[i + 1]\n"
    "            age = positions[:, None, None] - torch.arange(length, device=q.device)\n"
    "            scores.masked_fill_((age < 0) | (age >= (WINDOW or length)), -math.inf)\n"
    "            total = scores.logsumexp(-1)\n"
    "            if sinks is not None:\n"
    "                total = torch.logaddexp(total, sinks.float())\n"
    "            weights = (scores - total[..., None]).exp().unflatten(1, (-1, group))\n"
    "            output[first:end] = torch.einsum(\"qhgk,khd->qhgd\", weights, v).flatten(1, 2)\n"
    "            lse[first:end] = total / math.log(2)\n"
    "    return output, lse\n";

static const char SURVIVORS[] =
    "def survivors(probs, top_k, top_p):\n"
    "    ordered, order = probs.sort(-1, descending=True)\n"
    "    if top_k is not None:\n"
    "        places = torch.arange(probs.shape[1], device=probs.device)\n"
    "        ordered = ordered * ((places < top_k[:, None]) | (top_k[:, None] <= 0))\n"
    "    if top_p is not None:\n"
    "        sums = ordered.cumsum(-1)\n"
    "        ordered = ordered * (sums - ordered < top_p[:, None] * sums[:, -1:])\n"
    "    return torch.zeros_like(probs).scatter(-1, order, ordered)\n";

static const char SAMPLING[] =
    "    samples = []\n"
    "    for first in range(0, len(probs), 256):\n"
    "        rows = [x if x is None else x[first : first + 256] for x in (probs, top_k, top_p)]\n"
    "        samples.append(torch.multinomial(survivors(*rows), 1)[:, 0])\n"
    "    return torch.cat(samples)\n";

static const char MOE[] =
    "    output = torch.zeros_like(hidden_states, dtype=torch.float32)\n"
    "    for expert in range(len(gemm1_weights)):\n"
    "        tokens, places = torch.where(topk_ids == local_expert_offset + expert)\n"
    "        biases = [b if b is None else b[expert] for b in (gemm1_bias, gemm2_bias)]\n"
    "        gated = gate(F.linear(hidden_states[tokens], gemm1_weights[expert], biases[0]))\n"
    "        result = F.linear(gated, gemm2_weights[expert], biases[1])\n"
    "        output[tokens] += topk_weights[tokens, places, None] * result.float()\n"
    "    return output.bfloat16()\n";

static void write_gate(lks_gate_kind kind, lks_buffer *source) {
    static const char *const products[] = {
        [LKS_GATE_SILU] = "F.silu(g) * u",
        [LKS_GATE_GELU] = "F.gelu(g) * u",
        [LKS_GATE_GELU_TANH] = "F.gelu(g, approximate=\"tanh\") * u",
        [LKS_GATE_CLAMPED] = "F.silu(1.702 * g.clamp(max=7)) / 1.702 * (u.clamp(-7, 7) + 1)",
    };
    lks_buffer_format(source,
                      "\n\ndef gate(x):\n"
                      "    g, u = x.float().chunk(2, -1)\n"
                      "    return (%s).bfloat16()\n",
                      products[kind]);
}

/* What the form's body uses beside its inputs. */
static void write_helpers(const lks_definition *definition, lks_buffer *source) {
    lks_form form = definition->form;
    if (form == LKS_FORM_NORM) {
        lks_buffer_format(source, "\nEPSILON = %g\nOFFSET = %d\n", definition->epsilon,
                          (definition->features & LKS_WITH_OFFSET) != 0);
    } else if (form == LKS_FORM_GEMM) {
        lks_buffer_format(source, "\nDTYPE = torch.%s\n",
                          definition->features & LKS_WITH_F32_OUTPUT ? "float32" : "bfloat16");
    } else if (form == LKS_FORM_DECODE || form == LKS_FORM_PREFILL) {
        lks_buffer_format(source, "\nWINDOW = %d  # 0 for none\n", definition->window);
    } else if (form == LKS_FORM_SAMPLING) {
        lks_buffer_format(source, "\n\n%s", SURVIVORS);
    } else {
        write_gate(definition->gate, source);
    }
}

static void write_heading(const lks_definition *definition, lks_buffer *source) {
    lks_operands operands = lks_list_operands(definition, (lks_shape){0});
    lks_buffer_append_string(source, "\n\n@torch.no_grad()\ndef run(");
    for (int i = 0; operands.items[i].role != LKS_OPERAND_OUTPUT; i++) {
        lks_buffer_format(source, "%s%s", i ? ", " : "", operands.items[i].name);
    }
    lks_buffer_append_string(source, "):\n");
    for (size_t option = 0; option < LKS_LENGTH(OPTIONAL_INPUTS[0]); option++) {
        const char *name = OPTIONAL_INPUTS[definition->form][option];
        if (name && !lks_find_operand(&operands, name)) {
            lks_buffer_format(source, "    %s = None\n", name);
        }
    }
}

void lks_write_reference(const lks_definition *definition, lks_buffer *source) {
    static const char *const bodies[LKS_FORMS][2] = {
        [LKS_FORM_NORM] = {"", NORM},
        [LKS_FORM_GATE] = {"", "    return gate(input)\n"},
        [LKS_FORM_GEMM] = {"", GEMM},
        [LKS_FORM_DECODE] = {"    row_ends = range(len(q) + 1)\n", ATTENTION},
        [LKS_FORM_PREFILL] = {"    row_ends = qo_indptr.tolist()\n", ATTENTION},
        [LKS_FORM_SAMPLING] = {"", SAMPLING},
        [LKS_FORM_MOE] = {"", MOE},
    };
    lks_buffer_append_string(source,
                             "import math\n\nimport torch\nimport torch.nn.functional as F\n");
    write_helpers(definition, source);
    write_heading(definition, source);
    lks_buffer_format(source, "%s%s", bodies[definition->form][0], bodies[definition->form][1]);
}
