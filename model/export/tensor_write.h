/* tensor_write.h: quantises a model into the tensors of a GGUF file, a band of rows at a time. */
#pragma once

#include "base/gguf_writer.h"
#include "model/export/tensor_list.h"

/* Adds the tensors to the header, and notes their offsets. */
void tensors_describe(struct tensor_list *list, struct gguf_writer *writer);

struct tensor_file {
    int fd;           /* It has its full size, and is all zeros. */
    const char *name; /* For messages. */
    const struct bytes *header;
};

/* Writes the header and every tensor, showing progress, and notes each tensor's error. Neither the
 * bytes nor the errors depend on the number of threads, each of which holds one band. */
enum status tensors_write(struct tensor_list *list, struct tensor_file file, uint32_t thread_count,
                          struct error *err);
