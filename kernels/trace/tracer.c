#include "kernels/trace/tracer.h"

#include "base/memory.h"
#include "kernels/profile.h"
#include "kernels/trace/capture.h"

enum {
    /* An op whose class must be read from the device is looked at when its count of items changes,
     * and otherwise once in this many calls, so that the host seldom waits. */
    CALLS_BETWEEN_LOOKS = 64,
};

typedef struct {
    lks_definition definition;
    int count, calls;
} last_look;

struct lks_tracer {
    const lks_ops *wrapped;
    lks_ops ops;
    lks_records records;
    LKS_ARRAY(last_look) looks;
    bool sampled_anew; /* so the rows may have other definitions that are new */
};

static lks_capture new_capture(lks_device *device) {
    return (lks_capture){
        .device = device, .ops = device->tracer->wrapped, .records = &device->tracer->records};
}

static const char *span_name(lks_device *device, lks_definition definition, const char *op) {
    const lks_record *record = lks_record_of(&device->tracer->records, &definition);
    return record ? record->name.text : op;
}

static bool is_due(lks_tracer *tracer, lks_definition definition, int count) {
    if (count == 0 || definition.form == LKS_FORM_NONE) {
        return false;
    }
    size_t i = 0;
    while (i < tracer->looks.count &&
           !lks_same_definition(&tracer->looks.items[i].definition, &definition)) {
        i++;
    }
    if (i == tracer->looks.count) {
        LKS_PUSH(&tracer->looks, (last_look){.definition = definition});
    }
    last_look *look = &tracer->looks.items[i];
    bool due = look->count != count || ++look->calls % CALLS_BETWEEN_LOOKS == 0;
    look->count = count;
    return due;
}

/* Runs statements of the tracer's own, or the wrapped op under its definition's name. */
#define ASIDE(device, ...)                                                                         \
    do {                                                                                           \
        LKS_SPAN(device, LKS_SPAN_OP, LKS_TRACING_SPAN);                                           \
        __VA_ARGS__;                                                                               \
    } while (0)
#define RUN(device, op, args, definition)                                                          \
    do {                                                                                           \
        LKS_SPAN(device, LKS_SPAN_OP, span_name(device, definition, #op));                         \
        (device)->tracer->wrapped->op(device, args);                                               \
    } while (0)

static void end(lks_capture *capture) {
    if (capture->record) {
        ASIDE(capture->device, lks_capture_end(capture));
    }
}

static void add_norm(lks_device *device, const lks_add_norm_args *args) {
    lks_capture capture = new_capture(device);
    ASIDE(device, lks_capture_norm(&capture, args));
    RUN(device, add_norm, args, lks_norm_definition(args));
    end(&capture);
}

void lks_tracer_note_norm(lks_device *device, const lks_add_norm_args *args) {
    if (device->tracer) {
        lks_capture capture = new_capture(device);
        lks_capture_begin(&capture, lks_norm_definition(args),
                          (lks_call_class){.tokens = args->tokens});
        capture.snapshot.shape.sizes[0] = args->tokens;
        lks_capture_end(&capture);
    }
}

static void linear(lks_device *device, const lks_linear_args *args) {
    lks_capture gemm = new_capture(device), gate = gemm;
    ASIDE(device, lks_capture_gemm(&gemm, args); lks_capture_gate(&gate, args));
    RUN(device, linear, args, lks_gemm_definition(args));
    end(&gemm);
    end(&gate);
}

static void experts(lks_device *device, const lks_experts_args *args) {
    lks_capture capture = new_capture(device);
    ASIDE(device, lks_capture_experts(&capture, args));
    RUN(device, experts, args, lks_moe_definition(args));
    end(&capture);
}

static lks_capture look_at_attention(lks_device *device, const lks_attention_args *args,
                                     lks_form form) {
    lks_capture capture = new_capture(device);
    if (is_due(device->tracer, lks_attention_definition(args, form), args->count)) {
        ASIDE(device, lks_capture_attention(&capture, args, form));
    }
    return capture;
}

static void decode_attention(lks_device *device, const lks_attention_args *args) {
    lks_capture capture = look_at_attention(device, args, LKS_FORM_DECODE);
    RUN(device, decode_attention, args, lks_attention_definition(args, LKS_FORM_DECODE));
    end(&capture);
}

static void prefill_attention(lks_device *device, const lks_attention_args *args) {
    lks_capture capture = look_at_attention(device, args, LKS_FORM_PREFILL);
    RUN(device, prefill_attention, args, lks_attention_definition(args, LKS_FORM_PREFILL));
    end(&capture);
}

static void sample(lks_device *device, const lks_sample_args *args) {
    lks_capture capture = new_capture(device);
    lks_tracer *tracer = device->tracer;
    if (is_due(tracer, (lks_definition){.form = LKS_FORM_SAMPLING}, args->count) ||
        (tracer->sampled_anew && args->count > 0)) {
        ASIDE(device, lks_capture_sampling(&capture, args));
        tracer->sampled_anew = capture.record != NULL;
    }
    tracer->wrapped->sample(device, args);
    end(&capture);
}

void lks_tracer_start(lks_device *device) {
    lks_tracer *tracer = device->tracer = LKS_NEW(lks_tracer, 1);
    tracer->wrapped = device->ops;
    tracer->ops = *device->ops;
    tracer->ops.add_norm = add_norm;
    tracer->ops.linear = linear;
    tracer->ops.experts = experts;
    tracer->ops.decode_attention = decode_attention;
    tracer->ops.prefill_attention = prefill_attention;
    tracer->ops.sample = sample;
    device->ops = &tracer->ops;
}

void lks_tracer_stop(lks_device *device) {
    lks_tracer *tracer = device->tracer;
    if (tracer) {
        device->ops = tracer->wrapped;
        device->tracer = NULL;
        lks_records_free(&tracer->records);
        free(tracer->looks.items);
        free(tracer);
    }
}

const lks_records *lks_tracer_records(const lks_device *device) {
    return &device->tracer->records;
}
