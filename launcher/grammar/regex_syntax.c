#include "launcher/grammar/regex_syntax.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

enum {
    DEEPEST_GROUP = 100,
    MOST_REPEATS = 100000,
    SCAN_STEPS = 20000, /* what a pass over Unicode's tables counts as */
    NOT_A_CHARACTER = -1,
};

static const char SHORTHANDS[] = "dsw";

typedef struct {
    lks_effort *effort;
    const char *at, *end;
    bool generous;
    int depth;
    lks_regex_tree tree;
    lks_code_set shorthands[sizeof SHORTHANDS][2]; /* narrow and wide, once they are needed */
} parser;

/* A class as it reads where shorthands are ASCII, and where they are Unicode. */
typedef struct {
    lks_code_set readings[2];
} class_readings;

static bool malformed(parser *p, const char *what) {
    return LKS_GIVE_UP(p->effort, "invalid_value", "the regular expression has %s", what);
}

static bool unsupported(parser *p, const char *what) {
    return LKS_GIVE_UP(p->effort, "unsupported",
                       "the regular expression has %s, which cannot be enforced", what);
}

static bool more(const parser *p) {
    return p->at < p->end && !p->effort->code;
}

static bool take(parser *p, const char *text) {
    size_t length = strlen(text);
    bool found = (size_t)(p->end - p->at) >= length && memcmp(p->at, text, length) == 0;
    p->at += found ? length : 0;
    return found;
}

static int32_t take_character(parser *p) {
    int32_t code = 0;
    if (p->at == p->end) {
        malformed(p, "an unfinished escape or class");
    } else {
        p->at += utf8proc_iterate((const uint8_t *)p->at, p->end - p->at, &code);
    }
    return code;
}

static int add_node(parser *p, lks_regex_kind kind, int child) {
    lks_spend(p->effort, 4);
    LKS_PUSH(&p->tree.nodes,
             (lks_regex_node){.kind = kind, .last_child = child, .previous = LKS_NOWHERE});
    return (int)p->tree.nodes.count - 1;
}

static void add_child(parser *p, int parent, int child) {
    p->tree.nodes.items[child].previous = p->tree.nodes.items[parent].last_child;
    p->tree.nodes.items[parent].last_child = child;
}

/* ---- Classes ---- */

static void add_range(class_readings *class, int32_t first, int32_t last) {
    LKS_PUSH(&class->readings[0], (lks_code_range){first, last});
    LKS_PUSH(&class->readings[1], (lks_code_range){first, last});
}

static void add_set(parser *p, lks_code_set *target, const lks_code_set *set, bool inverted) {
    lks_code_set copy = {0};
    lks_spend(p->effort, (int64_t)set->count);
    LKS_APPEND(&copy, set->items, set->count);
    if (inverted) {
        lks_code_set_invert(&copy);
    }
    LKS_APPEND(target, copy.items, copy.count);
    free(copy.items);
}

static void add_shorthand(parser *p, class_readings *class, char letter) {
    char lower = (char)tolower(letter);
    for (int wide = 0; wide < 2; wide++) {
        lks_code_set *set = &p->shorthands[strchr(SHORTHANDS, lower) - SHORTHANDS][wide];
        if (set->count == 0 && lks_spend(p->effort, wide ? SCAN_STEPS : 0)) {
            lks_code_set_add_shorthand(set, lower, wide);
        }
        add_set(p, &class->readings[wide], set, letter != lower);
    }
}

static void add_category(parser *p, class_readings *class, bool inverted) {
    const char *close = take(p, "{") ? memchr(p->at, '}', p->end - p->at) : NULL;
    lks_code_set set = {0};
    if (!close || !lks_spend(p->effort, SCAN_STEPS) ||
        !lks_code_set_add_category(&set, p->at, close - p->at)) {
        unsupported(p, "a \\p that is not a general category such as \\p{L} or \\p{Nd}");
        return;
    }
    p->at = close + 1;
    add_set(p, &class->readings[0], &set, inverted);
    add_set(p, &class->readings[1], &set, inverted);
    free(set.items);
}

/* That many digits, or up to six in braces. */
static int32_t take_hexadecimal(parser *p, int digits) {
    bool braced = take(p, "{");
    int32_t code = 0;
    int taken = 0;
    for (; taken < (braced ? 6 : digits) && more(p) && isxdigit((uint8_t)*p->at); taken++) {
        char digit = *p->at++;
        code = 16 * code + (isdigit(digit) ? digit - '0' : tolower(digit) - 'a' + 10);
    }
    bool whole = braced ? taken > 0 && take(p, "}") : taken == digits;
    return whole && code <= LKS_LAST_CODE_POINT ? code : malformed(p, "a bad \\x or \\u escape");
}

static int32_t take_utf16(parser *p) {
    int32_t code = take_hexadecimal(p, 4);
    if (code >> 10 != 0xD800 >> 10) {
        return code;
    }
    const char *before = p->at;
    int32_t low = take(p, "\\u") ? take_hexadecimal(p, 4) : 0;
    if (low >> 10 == 0xDC00 >> 10) {
        return 0x10000 + ((code & 0x3FF) << 10) + (low & 0x3FF);
    }
    p->at = before;
    return code;
}

/* Returns one character, or adds a set of them to the class. */
static int32_t take_member(parser *p, class_readings *class) {
    static const char letters[] = "nrtfv0";
    if (!take(p, "\\")) {
        return take_character(p);
    }
    int32_t code = take_character(p);
    if (code > 0x7F || !isalnum(code)) {
        return code;
    }
    if (strchr(letters, code) && !(code == '0' && more(p) && isdigit((uint8_t)*p->at))) {
        return "\n\r\t\f\v"[strchr(letters, code) - letters];
    }
    if (code == 'x' || code == 'u') {
        return code == 'x' ? take_hexadecimal(p, 2) : take_utf16(p);
    }
    if (strchr(SHORTHANDS, tolower(code))) {
        add_shorthand(p, class, (char)code);
    } else if (tolower(code) == 'p') {
        add_category(p, class, code == 'P');
    } else {
        unsupported(p, (char[]){'\\', (char)code, '\0'});
    }
    return NOT_A_CHARACTER;
}

static void take_brackets(parser *p, class_readings *class) {
    bool inverted = take(p, "^");
    if (take(p, "]")) {
        unsupported(p, "a class that starts with an unescaped ]");
    }
    while (!p->effort->code && !take(p, "]")) {
        if (take(p, "[:")) {
            unsupported(p, "a POSIX class");
        }
        int32_t first = take_member(p, class);
        int32_t last = first;
        if (first != NOT_A_CHARACTER && p->end - p->at > 1 && p->at[1] != ']' && take(p, "-")) {
            last = take_member(p, class);
        }
        if (last < first) {
            malformed(p, "a range that runs backwards or ends in a class");
        } else if (first != NOT_A_CHARACTER) {
            add_range(class, first, last);
        }
    }
    for (int wide = 0; inverted && wide < 2; wide++) {
        lks_code_set_invert(&class->readings[wide]);
    }
}

/* The union of the two readings, or what they share, which is the same among their gaps. */
static lks_code_set reconcile(parser *p, class_readings *class) {
    lks_code_set set = {0};
    for (int wide = 0; wide < 2; wide++) {
        add_set(p, &set, &class->readings[wide], !p->generous);
        free(class->readings[wide].items);
    }
    if (p->generous) {
        lks_code_set_tidy(&set);
    } else {
        lks_code_set_invert(&set);
    }
    return set;
}

static int take_class(parser *p) {
    class_readings class = {0};
    if (take(p, ".")) {
        add_range(&class, '\n', '\n');
        LKS_PUSH(&class.readings[0], (lks_code_range){'\r', '\r'});
        LKS_PUSH(&class.readings[0], (lks_code_range){0x2028, 0x2029});
        lks_code_set_invert(&class.readings[0]);
        lks_code_set_invert(&class.readings[1]);
    } else if (take(p, "[")) {
        take_brackets(p, &class);
    } else {
        int32_t code = take_member(p, &class);
        if (code != NOT_A_CHARACTER) {
            add_range(&class, code, code);
        }
    }
    int node = add_node(p, LKS_REGEX_SET, LKS_NOWHERE);
    p->tree.nodes.items[node].set = reconcile(p, &class);
    return node;
}

/* ---- Structure ---- */

static int take_choice(parser *p);

static int take_group(parser *p) {
    bool ahead = take(p, "?=");
    bool not_ahead = !ahead && take(p, "?!");
    if (take(p, "?<=") || take(p, "?<!")) {
        unsupported(p, "a lookbehind");
    } else if (take(p, "?<") || take(p, "?P<")) {
        while (more(p) && !take(p, ">")) {
            take_character(p);
        }
    } else if (!take(p, "?:") && take(p, "?")) {
        unsupported(p, "flags or a special group after \"(?\"");
    }
    if (++p->depth > DEEPEST_GROUP) {
        unsupported(p, "groups nested more than 100 deep");
    }
    /* What must not come next is read the other way, so that the whole stays on the safe side. */
    p->generous ^= not_ahead;
    int node = take_choice(p);
    p->generous ^= not_ahead;
    p->depth--;
    if (!take(p, ")")) {
        malformed(p, "a ( without its )");
    }
    return ahead || not_ahead ? add_node(p, ahead ? LKS_REGEX_AHEAD : LKS_REGEX_NOT_AHEAD, node)
                              : node;
}

static int take_count(parser *p, int absent) {
    int count = absent;
    for (bool first = true; more(p) && isdigit((uint8_t)*p->at); first = false) {
        count = (first ? 0 : 10 * count) + (*p->at++ - '0');
        if (count > MOST_REPEATS) {
            unsupported(p, "a count above 100,000");
        }
    }
    return count;
}

/* A brace that starts no count is a character. */
static bool take_quantifier(parser *p, int *least, int *most) {
    const char *before = p->at;
    if (take(p, "*") || take(p, "+") || take(p, "?")) {
        *least = *before == '+';
        *most = *before == '?' ? 1 : LKS_UNBOUNDED;
        return true;
    }
    if (take(p, "{") && !take(p, "}")) {
        *least = take_count(p, 0);
        *most = take(p, ",") ? take_count(p, LKS_UNBOUNDED) : *least;
        if (take(p, "}")) {
            return *least <= *most || malformed(p, "a count that runs backwards");
        }
    }
    p->at = before;
    return false;
}

static int take_atom(parser *p) {
    if (take(p, "^") || take(p, "\\A")) {
        return add_node(p, LKS_REGEX_START, LKS_NOWHERE);
    }
    if (take(p, "$") || take(p, "\\Z") || take(p, "\\z")) {
        return add_node(p, LKS_REGEX_END, LKS_NOWHERE);
    }
    if (take_quantifier(p, &(int){0}, &(int){0})) {
        malformed(p, "a quantifier with nothing to repeat");
    }
    return take(p, "(") ? take_group(p) : take_class(p);
}

static int take_term(parser *p) {
    int node = take_atom(p);
    int least = 0;
    int most = 0;
    if (take_quantifier(p, &least, &most)) {
        take(p, "?"); /* laziness does not change what can match */
        node = add_node(p, LKS_REGEX_REPEAT, node);
        p->tree.nodes.items[node].least = least;
        p->tree.nodes.items[node].most = most;
    }
    return node;
}

static int take_choice(parser *p) {
    int choice = add_node(p, LKS_REGEX_CHOICE, LKS_NOWHERE);
    do {
        int sequence = add_node(p, LKS_REGEX_SEQUENCE, LKS_NOWHERE);
        while (more(p) && *p->at != '|' && *p->at != ')') {
            add_child(p, sequence, take_term(p));
        }
        add_child(p, choice, sequence);
    } while (more(p) && take(p, "|"));
    return choice;
}

lks_regex_tree lks_regex_parse(lks_effort *effort, const char *source, size_t length,
                               bool generous) {
    parser p = {.effort = effort, .at = source, .end = source + length, .generous = generous};
    p.tree.root = take_choice(&p);
    if (more(&p)) {
        malformed(&p, "a ) without its (");
    }
    for (size_t i = 0; i < sizeof SHORTHANDS; i++) {
        free(p.shorthands[i][0].items);
        free(p.shorthands[i][1].items);
    }
    return p.tree;
}

void lks_regex_tree_free(lks_regex_tree *tree) {
    for (size_t i = 0; i < tree->nodes.count; i++) {
        free(tree->nodes.items[i].set.items);
    }
    free(tree->nodes.items);
}
