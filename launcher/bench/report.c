#include "launcher/bench/report.h"

#include <jansson.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "base/file.h"
#include "base/memory.h"
#include "base/numbers.h"

enum {
    FORMAT_VERSION = 1,
    LABEL_WIDTH = 48,
    NAME_WIDTH = 18,
    LEAST_COLUMN_WIDTH = 10,
};

extern const char lks_commit[]; /* written by cmake/commit.cmake */

struct lks_report {
    json_t *root, *rows;
    int ranks;
    const lks_figure *columns;
    int column_count;
};

lks_report *lks_report_create(const char *benchmark, int ranks) {
    lks_report *report = LKS_NEW(lks_report, 1);
    report->ranks = ranks;
    report->root = json_pack("{si ss si}", "format_version", FORMAT_VERSION, "benchmark", benchmark,
                             "ranks", ranks);
    return report;
}

void lks_report_destroy(lks_report *report) {
    if (report) {
        json_decref(report->root);
        free(report);
    }
}

bool lks_report_save(const lks_report *report, const char *path, lks_error *error) {
    char *json = json_dumps(report->root, JSON_INDENT(2) | JSON_REAL_PRECISION(7));
    char *text = lks_format("%s\n", json);
    bool ok = lks_file_replace(path, text, strlen(text), error);
    free(text);
    free(json);
    return ok;
}

void lks_report_text(lks_report *report, const char *key, const char *label, const char *text) {
    if (report) {
        json_object_set_new(report->root, key, json_string(text));
        printf("# %s: %s\n", label, text);
        fflush(stdout);
    }
}

static void report_command(lks_report *report) {
    lks_buffer words = {0};
    lks_file_read("/proc/self/cmdline", 1 << 20, &words, &(lks_error){{0}});
    for (size_t i = 0; i + 1 < words.length; i++) {
        words.data[i] = words.data[i] ? words.data[i] : ' ';
    }
    lks_report_text(report, "command", "command", words.data ? words.data : "");
    lks_buffer_free(&words);
}

void lks_report_begin(lks_report *report, const char *device, int ranks_on_device) {
    if (!report) {
        return;
    }
    lks_report_text(report, "device", "device", device);
    json_object_set_new(report->root, "ranks_on_device", json_integer(ranks_on_device));
    printf("# ranks: %d", report->ranks);
    if (ranks_on_device > 1) {
        printf(", with %d sharing one device", ranks_on_device);
    }
    printf("\n");
    report_command(report);
    lks_report_text(report, "commit", "commit", lks_commit);
}

static json_t *number(double value, int decimals) {
    if (!isfinite(value)) {
        return json_null();
    }
    return decimals == 0 ? json_integer(llround(value)) : json_real(value);
}

static void print_number(double value, int width, int decimals) {
    if (isfinite(value)) {
        printf("%*.*f", width, decimals, value);
    } else {
        printf("%*s", width, "-");
    }
}

void lks_report_figure(lks_report *report, lks_figure figure, double value) {
    if (report) {
        json_object_set_new(report->root, figure.key, number(value, figure.decimals));
        printf("%-*s", LABEL_WIDTH, figure.label);
        print_number(value, LEAST_COLUMN_WIDTH + 2, figure.decimals);
        printf("\n");
        fflush(stdout);
    }
}

static int column_width(const lks_figure *column) {
    return 2 + (int)lks_max(LEAST_COLUMN_WIDTH, (int64_t)strlen(column->label));
}

static void start_table(lks_report *report, const char *key, const lks_figure *columns, int count) {
    report->columns = columns;
    report->column_count = count;
    report->rows = json_array();
    json_object_set_new(report->root, key, report->rows);
    for (int i = 0; i < count; i++) {
        printf("%*s", column_width(&columns[i]), columns[i].label);
    }
    printf("\n");
}

static void add_row(lks_report *report, json_t *row, const double *values) {
    for (int i = 0; i < report->column_count; i++) {
        const lks_figure *column = &report->columns[i];
        json_object_set_new(row, column->key, number(values[i], column->decimals));
        print_number(values[i], column_width(column), column->decimals);
    }
    json_array_append_new(report->rows, row);
    printf("\n");
    fflush(stdout);
}

void lks_report_table(lks_report *report, const lks_figure *columns, int count) {
    if (report) {
        start_table(report, "rows", columns, count);
    }
}

void lks_report_row(lks_report *report, const double *values) {
    if (report) {
        add_row(report, json_object(), values);
    }
}

void lks_report_named_table(lks_report *report, const char *key, const lks_figure *columns,
                            int count) {
    if (report) {
        printf("%-*s", NAME_WIDTH, key);
        start_table(report, key, columns, count);
    }
}

void lks_report_named_row(lks_report *report, const char *name, const double *values) {
    if (report) {
        printf("%-*s", NAME_WIDTH, name);
        add_row(report, json_pack("{ss}", "name", name), values);
    }
}
