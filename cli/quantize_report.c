/* quantize_report.c: sums the tensors up by role, which is a tensor's name without its layer. */
#include "cli/quantize_report.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

#include "base/json.h"
#include "base/macros.h"
#include "base/size.h"
#include "cli/table.h"

struct role_sum {
    struct gguf_tensor_name role;
    uint32_t tensors_by_layout[LAYOUT_COUNT];
    uint64_t weights, bytes;
    double squared_values, squared_errors;
};

/* A role of matrices may have two names, as with shared experts. */
struct summary {
    struct role_sum roles[2 * MATRIX_ROLE_COUNT];
    size_t role_count;
    struct role_sum vectors, total;
};

static struct role_sum *role_of(struct summary *summary, const struct listed_tensor *tensor)
{
    if (tensor->columns == 0)
        return &summary->vectors;
    struct gguf_tensor_name name = tensor->name;
    *strrchr(name.text, '.') = '\0';
    const char *layer_end = strrchr(name.text, '.');
    const char *role = layer_end != NULL ? layer_end + 1 : name.text;
    for (size_t i = 0; i < summary->role_count; i++)
        if (strcmp(summary->roles[i].role.text, role) == 0)
            return &summary->roles[i];
    struct role_sum *added = &summary->roles[summary->role_count++];
    memcpy(added->role.text, role, strlen(role) + 1);
    return added;
}

static void add(struct role_sum *sum, const struct listed_tensor *tensor)
{
    sum->tensors_by_layout[tensor->type->layout]++;
    sum->weights += listed_tensor_values(tensor);
    sum->bytes += listed_tensor_bytes(tensor);
    sum->squared_values += tensor->squared_values;
    sum->squared_errors += tensor->squared_errors;
}

static double bits_per_weight(const struct role_sum *sum)
{
    return 8 * (double)sum->bytes / (double)sum->weights;
}

static double relative_error(const struct role_sum *sum)
{
    return sum->squared_values > 0 ? sqrt(sum->squared_errors / sum->squared_values) : 0;
}

static void add_row(struct table *table, const struct role_sum *sum)
{
    char types[LAYOUT_COUNT * 24] = "";
    for (enum layout layout = 0; layout < LAYOUT_COUNT; layout++) {
        const size_t used = strlen(types);
        if (sum->tensors_by_layout[layout] > 0)
            snprintf(types + used, sizeof types - used, "%s%u %s", used > 0 ? ", " : "",
                     sum->tensors_by_layout[layout], layout_name(layout));
    }
    table_cell(table, "%s", sum->role.text);
    table_cell(table, "%" PRIu64, sum->weights);
    table_cell(table, "%s", size_format(sum->bytes).text);
    table_cell(table, "%.2f", bits_per_weight(sum));
    table_cell(table, "%.2f%%", 100 * relative_error(sum));
    table_cell(table, "%s", types);
}

static enum status print_table(const struct quantize_result *result, const struct summary *summary,
                               struct error *err)
{
    static const struct table_column columns[] = {
        {.title = "ROLE"},        {"WEIGHTS", .right = true, .expendable = 1},
        {"SIZE", .right = true},  {"BITS", .right = true},
        {"ERROR", .right = true}, {"TENSORS", .elastic = true},
    };
    struct table table = {.columns = columns, .column_count = COUNT_OF(columns)};
    for (size_t i = 0; i < summary->role_count; i++)
        add_row(&table, &summary->roles[i]);
    add_row(&table, &summary->total);
    struct screen screen = screen_of(stdout);
    table_print(&table, &screen);
    screen_say(&screen, 2, "Wrote %s: %s of %s%s. ERROR is the RMS error relative to the weights.",
               result->path, size_format(result->file_bytes).text, result->type,
               result->calibration_tokens > 0 ? ", calibrated" : "");
    return screen.failed ? error_no_memory(err) : STATUS_OK;
}

/* Adds the sum's figures to the object, which it takes. NULL without memory. */
static json_t *with_figures(json_t *object, const struct role_sum *sum)
{
    json_t *types = json_object();
    for (enum layout layout = 0; layout < LAYOUT_COUNT; layout++)
        if (sum->tensors_by_layout[layout] > 0 &&
            json_object_set_new(types, layout_name(layout),
                                json_integer(sum->tensors_by_layout[layout])) != 0)
            json_decrefp(&types);
    json_t *figures =
        json_pack("{s:I, s:I, s:f, s:f, s:o}", "weights", (json_int_t)sum->weights, "tensor_bytes",
                  (json_int_t)sum->bytes, "bits_per_weight", bits_per_weight(sum), "relative_error",
                  relative_error(sum), "tensors", types);
    if (json_object_update_new(object, figures) != 0)
        json_decrefp(&object);
    return object;
}

static enum status print_json(const struct quantize_result *result, const struct summary *summary,
                              struct error *err)
{
    json_t *roles = json_object();
    for (const struct role_sum *sum = summary->roles; sum < summary->roles + summary->role_count;
         sum++)
        if (json_object_set_new(roles, sum->role.text, with_figures(json_object(), sum)) != 0)
            json_decrefp(&roles);
    json_t *report = with_figures(json_pack("{s:s, s:I, s:I}", "type", result->type, "file_bytes",
                                            (json_int_t)result->file_bytes, "calibration_tokens",
                                            (json_int_t)result->calibration_tokens),
                                  &summary->total);
    const bool whole = json_object_set_new(report, "roles", roles) == 0;
    if (whole && json_dumpf(report, stdout, 0) == 0)
        putchar('\n');
    json_decref(report);
    return whole ? STATUS_OK : error_no_memory(err);
}

enum status quantize_report_print(const struct quantize_result *result, bool json,
                                  struct error *err)
{
    struct summary summary = {.vectors.role = {"vectors"}, .total.role = {"total"}};
    for (uint32_t i = 0; i < result->list->tensor_count; i++) {
        add(role_of(&summary, &result->list->tensors[i]), &result->list->tensors[i]);
        add(&summary.total, &result->list->tensors[i]);
    }
    summary.roles[summary.role_count++] = summary.vectors;
    return json ? print_json(result, &summary, err) : print_table(result, &summary, err);
}
