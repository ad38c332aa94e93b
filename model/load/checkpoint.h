/* checkpoint.h: a model's tensors as its publisher stored them, whatever the file format.
 *
 * A format's reader adds files and tensors, and gives each tensor the function that decodes it.
 * Once open and joined (quantised/quantised.h), it never changes, and any number of threads may
 * read it. */
#pragma once

#include <stddef.h>
#include <stdint.h>
#include <sys/stat.h>

#include "base/error.h"
#include "kernels/layout.h"
#include "model/load/config.h"
#include "model/load/shard_index.h"

enum {
    TENSOR_MAX_RANK = 8,
};

struct checkpoint_file {
    char *path;
    int fd;
    struct stat opened; /* As the file was when it was opened. */
};

struct stored_tensor {
    char *name;
    const char *type;   /* Static; the format's own word for it, such as "BF16". */
    enum layout layout; /* One that holds its values exactly. */
    uint32_t rank;
    uint64_t shape[TENSOR_MAX_RANK]; /* Outermost first. */
    const struct checkpoint_file *file;
    uint64_t offset_bytes, size_bytes;
    /* Writes count values, from the row-major index `first` on. NULL for an unsupported type. */
    enum status (*read)(const struct stored_tensor *tensor, uint64_t first, size_t count,
                        float *out, struct error *err);
    /* For a quantised matrix: stores `count` rows, from `first` on, in `layout` and without
     * rounding, as the rows from `at` on of some tiles that began as zeros. The rows of a stack are
     * numbered on from one matrix to the next. */
    enum status (*pack_rows)(const struct stored_tensor *tensor, uint64_t first, uint32_t count,
                             void *tiles, uint32_t at, struct error *err);
    /* Unless NULL, pack_rows() moves the columns, and this writes the packed_matrix's order. */
    enum status (*column_order)(const struct stored_tensor *tensor, uint32_t *out,
                                struct error *err);
    bool outputs_first; /* It is [outputs, inputs], even in a family that stores the reverse. */
    void *details;      /* Its reader's own; freed with the checkpoint. */
};

struct checkpoint {
    struct checkpoint_file files[SHARD_INDEX_MAX_SHARDS];
    uint32_t file_count;
    struct stored_tensor *tensors; /* Sorted by name. */
    size_t tensor_count;
    struct quantised_parts *parts; /* What quantised_join() made its matrices of; may be NULL. */
    const char *side_file;         /* Static; unless NULL, it says how to decode them. */
    bool may_lack_values;          /* It comes from checkpoint_open_headers(). */
};

/* Reads and validates the headers alone, of a folder or of a GGUF model. The caller releases *out
 * with checkpoint_close(). */
enum status checkpoint_open(const char *folder, struct checkpoint **out, struct error *err);

/* Likewise, but a GGUF file may end with its header; its tensors then start where it ends. */
enum status checkpoint_open_headers(const char *folder, struct checkpoint **out, struct error *err);
void checkpoint_close(struct checkpoint *checkpoint); /* NULL is fine. */

/* For a format's reader: opens one more file, for which there is room. */
enum status checkpoint_add_file(struct checkpoint *checkpoint, const char *path,
                                const struct checkpoint_file **out, struct error *err);

/* NULL if there is none. */
const struct stored_tensor *checkpoint_find(const struct checkpoint *checkpoint, const char *name);

/* STATUS_ABORTED if a file has been written to since it was opened. */
enum status checkpoint_check_unchanged(const struct checkpoint *checkpoint, struct error *err);
