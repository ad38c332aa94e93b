/* streams.c: reads text arguments, and notices lost output. */
#include "cli/streams.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "base/file.h"
#include "base/unicode_file.h"

static enum status read_input(size_t max_bytes, struct bytes *out, struct error *err)
{
    if (isatty(STDIN_FILENO))
        fputs("Type the text, then Ctrl-D.\n", stderr);
    TRY(file_read_fd(STDIN_FILENO, "standard input", max_bytes, out, err));
    enum status status = unicode_file_decode("standard input", out, err);
    if (status != STATUS_OK)
        bytes_free(out);
    return status;
}

enum status read_text_argument(const char *argument, size_t max_bytes, struct bytes *out,
                               struct error *err)
{
    *out = (struct bytes){0};
    if (strcmp(argument, "-") == 0)
        return read_input(max_bytes, out, err);
    if (strlen(argument) > max_bytes)
        return error_set(err, STATUS_EXHAUSTED, "the text is larger than the limit of %zu bytes",
                         max_bytes);
    return bytes_append(out, argument, strlen(argument)) ? STATUS_OK : error_no_memory(err);
}

enum status flush_output(struct error *err)
{
    if (fflush(stdout) != 0)
        return error_errno(err, errno, "cannot write to standard output");
    if (ferror(stdout))
        return error_set(err, STATUS_UNAVAILABLE, "cannot write to standard output");
    return STATUS_OK;
}
