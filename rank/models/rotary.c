/* An angle is a frequency times a position of up to millions, so the last bit of a frequency shows.
 * Each step is therefore rounded to FP32 where transformers rounds it. */
#include "rank/models/rotary.h"

#include "base/memory.h"
#include "rank/models/family.h"

typedef struct {
    lks_config top, parameters;
    double theta;
    int head_dim;      /* as far as it turns */
    int max_positions; /* as configured */
} rotary_settings;

/* The reciprocal of a pair's unscaled frequency. */
static float period(const rotary_settings *settings, int pair) {
    float exponent = (float)(2 * pair) / (float)settings->head_dim;
    return (float)pow((double)(float)settings->theta, (double)exponent);
}

static int original_positions(const rotary_settings *settings) {
    const char *key = "original_max_position_embeddings";
    lks_config holder = lks_config_has(settings->top, key) ? settings->top : settings->parameters;
    return lks_config_integer(holder, key, settings->max_positions, 1, LKS_MAX_POSITIONS);
}

/* Each kind adjusts the default frequencies, and returns the positions that it is meant to reach.
 */

static double scale_nothing(const rotary_settings *settings,
                            __attribute__((unused)) lks_rotary *rotary) {
    return settings->max_positions;
}

static double scale_linear(const rotary_settings *settings, lks_rotary *rotary) {
    double factor = lks_config_positive(settings->parameters, "factor", 0);
    for (int pair = 0; pair < settings->head_dim / 2; pair++) {
        rotary->frequencies[pair] /= (float)factor;
    }
    return settings->max_positions * factor;
}

static double scale_llama3(const rotary_settings *settings, lks_rotary *rotary) {
    float factor = (float)lks_config_positive(settings->parameters, "factor", 0);
    double low = lks_config_positive(settings->parameters, "low_freq_factor", 0);
    double high = lks_config_positive(settings->parameters, "high_freq_factor", 0);
    double original = original_positions(settings);
    for (int pair = 0; pair < settings->head_dim / 2; pair++) {
        float frequency = rotary->frequencies[pair];
        /* torch divides a number by a tensor as the tensor's reciprocal times the number. */
        float wavelength = 1 / frequency * (float)(2 * M_PI);
        if (wavelength > (float)(original / low)) {
            rotary->frequencies[pair] = frequency / factor;
        } else if (wavelength >= (float)(original / high)) {
            float kept = (1 / wavelength * (float)original - (float)low) / (float)(high - low);
            rotary->frequencies[pair] = (1 - kept) * frequency / factor + kept * frequency;
        }
    }
    return settings->max_positions;
}

/* For the settings of yarn in which 0 also means absent. */
static double optional(lks_config parameters, const char *key, double fallback) {
    const json_t *value = json_object_get(parameters.object, key);
    bool is_zero = json_is_number(value) && json_number_value(value) == 0;
    return lks_config_has(parameters, key) && !is_zero ? lks_config_positive(parameters, key, 0)
                                                       : fallback;
}

static double yarn_growth(double factor, double weight) {
    return factor <= 1 ? 1 : 0.1 * weight * log(factor) + 1;
}

static double yarn_magnitude(lks_config parameters, double factor) {
    double weight = optional(parameters, "mscale", 0);
    double divisor_weight = optional(parameters, "mscale_all_dim", 0);
    double implied = weight > 0 && divisor_weight > 0
                         ? yarn_growth(factor, weight) / yarn_growth(factor, divisor_weight)
                         : yarn_growth(factor, 1);
    return lks_config_positive(parameters, "attention_factor", implied);
}

/* The pair that makes `turns` full turns within the original positions. */
static double yarn_pair(const rotary_settings *settings, double turns) {
    return settings->head_dim * log(original_positions(settings) / (turns * 2 * M_PI)) /
           (2 * log(settings->theta));
}

static double scale_yarn(const rotary_settings *settings, lks_rotary *rotary) {
    lks_config parameters = settings->parameters;
    double original = original_positions(settings);
    double factor = lks_config_positive(parameters, "factor", settings->max_positions / original);
    double low = yarn_pair(settings, optional(parameters, "beta_fast", 32));
    double high = yarn_pair(settings, optional(parameters, "beta_slow", 1));
    bool truncate = lks_config_flag(parameters, "truncate", true);
    low = fmax(truncate ? floor(low) : low, 0);
    high = fmin(truncate ? ceil(high) : high, settings->head_dim - 1);
    float span = (float)(high == low ? 0.001 : high - low);
    for (int pair = 0; pair < settings->head_dim / 2; pair++) {
        float kept = 1 - fminf(fmaxf(((float)pair - (float)low) / span, 0), 1);
        float stretched = 1 / ((float)factor * period(settings, pair));
        rotary->frequencies[pair] = stretched * (1 - kept) + rotary->frequencies[pair] * kept;
    }
    rotary->magnitude = (float)yarn_magnitude(parameters, factor);
    return original * factor;
}

/* A setting that old configs have at the top and new ones among the parameters. */
static double inherited(const rotary_settings *settings, const char *key, double fallback) {
    return lks_config_positive(settings->parameters, key,
                               lks_config_positive(settings->top, key, fallback));
}

/* Pairs and frequencies are those of the whole head, but only the fastest turn. */
static double scale_proportional(const rotary_settings *settings, lks_rotary *rotary) {
    double turning =
        floor(inherited(settings, "partial_rotary_factor", 1) * settings->head_dim / 2);
    float factor = (float)lks_config_positive(settings->parameters, "factor", 1);
    for (int pair = 0; pair < rotary->pairs; pair++) {
        rotary->frequencies[pair] = pair < turning ? rotary->frequencies[pair] / factor : 0;
    }
    return settings->max_positions;
}

static const char *type_of(const rotary_settings *settings) {
    const char *old_name = lks_config_string(settings->parameters, "type", "default");
    return lks_config_string(settings->parameters, "rope_type", old_name);
}

static double scale(const rotary_settings *settings, lks_rotary *rotary) {
    static const struct {
        const char *name;
        double (*scale)(const rotary_settings *settings, lks_rotary *rotary);
    } kinds[] = {
        {"default", scale_nothing},
        {"linear", scale_linear},
        {"llama3", scale_llama3},
        {"yarn", scale_yarn},
        {"proportional", scale_proportional},
    };
    const char *name = type_of(settings);
    for (size_t i = 0; i < LKS_LENGTH(kinds); i++) {
        if (strcmp(kinds[i].name, name) == 0) {
            return kinds[i].scale(settings, rotary);
        }
    }
    lks_config_refuse(
        settings->top,
        "the rope_type \"%s\" is not supported; default, linear, llama3, yarn and proportional are",
        name);
    return 0;
}

/* How many of a head's elements the angles are spread over. */
static int turning_elements(const rotary_settings *settings, const lks_family *family) {
    double implied = family->defaults.rotary_share;
    double share = inherited(settings, "partial_rotary_factor", implied > 0 ? implied : 1);
    if (share == 1 || strcmp(type_of(settings), "proportional") == 0) {
        return settings->head_dim;
    }
    int elements = (int)(settings->head_dim * fmin(share, 1));
    if (implied == 0) {
        lks_config_refuse(settings->top, "a partial_rotary_factor other than 1 is not supported");
    } else if (share > 1 || elements == 0 || elements % 2 != 0) {
        lks_config_refuse(settings->top,
                          "a partial_rotary_factor of %g does not turn whole pairs of a head of %d",
                          share, settings->head_dim);
    }
    return elements;
}

static void refuse_unsupported(const rotary_settings *settings, const lks_family *family) {
    if (!family->nested.model_type && lks_config_has(settings->parameters, "mrope_section")) {
        lks_config_refuse(settings->top, "%s.mrope_section is not supported",
                          settings->parameters.key);
    }
    const char *keys[] = {"full_attention", "sliding_attention"};
    for (size_t i = 0; i < LKS_LENGTH(keys); i++) {
        if (lks_config_has(settings->parameters, keys[i])) {
            lks_config_refuse(settings->top, "%s.%s is not supported", settings->parameters.key,
                              keys[i]);
        }
    }
}

static lks_rotary_sections parse_sections(lks_config parameters, const lks_family *family) {
    const char *key = "mrope_section";
    if (!lks_config_has(parameters, key)) {
        return family->images.sections;
    }
    double counts[3] = {0};
    bool valid = lks_config_numbers(parameters, key, counts, 3) == 3;
    for (int axis = 0; axis < 3; axis++) {
        valid = valid && counts[axis] >= 0 && counts[axis] <= LKS_MAX_HEAD_DIM;
    }
    if (!valid) {
        lks_config_refuse(parameters, "%s.%s must be three counts of pairs", parameters.key, key);
        return family->images.sections;
    }
    return (lks_rotary_sections){.down = (int)counts[1], .across = (int)counts[2]};
}

/* Returns the positions that this kind of attention reaches. */
static int parse(lks_config config, lks_config parameters, int kind,
                 lks_architecture *architecture) {
    int head_dim = lks_architecture_attention(architecture, kind).head_dim;
    double theta = architecture->family->defaults.rope_theta;
    rotary_settings settings = {
        .top = config,
        .parameters = parameters,
        .head_dim = head_dim,
        .max_positions = architecture->max_positions,
    };
    settings.theta = inherited(&settings, "rope_theta", theta > 0 ? theta : 10000);
    refuse_unsupported(&settings, architecture->family);
    head_dim = settings.head_dim = turning_elements(&settings, architecture->family);

    lks_rotary *rotary = &architecture->rotary[kind];
    *rotary = (lks_rotary){
        .pairs = head_dim / 2, .frequencies = LKS_NEW(float, (size_t)head_dim / 2), .magnitude = 1};
    for (int pair = 0; pair < head_dim / 2; pair++) {
        rotary->frequencies[pair] = 1 / period(&settings, pair);
    }
    rotary->sections = parse_sections(parameters, architecture->family);
    double reach = fmin(scale(&settings, rotary), LKS_MAX_POSITIONS);
    for (int pair = 0; pair < head_dim / 2; pair++) {
        if (!isfinite(rotary->frequencies[pair] * LKS_MAX_POSITIONS)) {
            lks_config_refuse(config, "the rotary settings give a frequency that is not finite");
        }
    }
    return (int)fmax(reach, settings.max_positions);
}

void lks_rotary_parse(lks_config config, lks_architecture *architecture) {
    lks_config old = lks_config_section(config, "rope_scaling");
    lks_config parameters = old.object ? old : lks_config_section(config, "rope_parameters");
    const char *implied = architecture->family->defaults.rope_parameters;
    json_t *defaults =
        !parameters.object && implied ? json_loads(implied, JSON_DECODE_INT_AS_REAL, NULL) : NULL;
    parameters.object = defaults ? defaults : parameters.object;
    int reach = LKS_MAX_POSITIONS;
    for (int kind = 0; kind < LKS_ATTENTION_KINDS; kind++) {
        const char *section = architecture->family->rope_sections[kind];
        if (lks_architecture_attention(architecture, kind).heads == 0) {
            continue;
        }
        if (section && !lks_config_has(parameters, section)) {
            lks_config_refuse(config, "%s has no %s", parameters.key, section);
        }
        lks_config own = section ? lks_config_section(parameters, section) : parameters;
        reach = (int)lks_min(reach, parse(config, own, kind, architecture));
    }
    architecture->max_positions = reach;
    json_decref(defaults);
}
