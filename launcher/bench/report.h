/* A benchmark's figures: printed as they come, and kept for --json. Calls on a NULL report do
 * nothing, so ranks other than 0 can run the same code. */
#pragma once

#include "base/error.h"

typedef struct lks_report lks_report;

typedef struct {
    const char *key; /* in the JSON; it ends with the unit */
    const char *label;
    int decimals;
} lks_figure;

lks_report *lks_report_create(const char *benchmark, int ranks);
void lks_report_destroy(lks_report *report);
bool lks_report_save(const lks_report *report, const char *path, lks_error *error);

/* Comes first: prints the card, the command and the commit. */
void lks_report_begin(lks_report *report, const char *device, int ranks_on_device);

void lks_report_text(lks_report *report, const char *key, const char *label, const char *text);
void lks_report_figure(lks_report *report, lks_figure figure, double value);

/* Starts a table, which the JSON has as "rows". The columns must last as long as rows are added. */
void lks_report_table(lks_report *report, const lks_figure *columns, int count);

/* A value for each column; NaN where there is none. */
void lks_report_row(lks_report *report, const double *values);

/* The same for a table whose rows have names. The JSON has it as `key`. */
void lks_report_named_table(lks_report *report, const char *key, const lks_figure *columns,
                            int count);
void lks_report_named_row(lks_report *report, const char *name, const double *values);
