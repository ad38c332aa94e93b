/* input.c: see input.h. */
#include "input.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/macros.h"

enum {
    PADDING_UNIT_BYTES = 16 << 10,
    PADDING_UNITS = 128,
    PADDING_BYTE = 0x3c, /* Repeated, it is a modest positive number in every float type. */
};

struct input input_take_part(struct input *input)
{
    const struct input part = {input->data, strnlen(input->data, input->size)};
    const size_t taken = MIN_OF(part.size + 1, input->size);
    *input = (struct input){input->data + taken, input->size - taken};
    return part;
}

static void write_all(int fd, const void *data, size_t size)
{
    struct error err;
    if (file_write_fd(fd, "the input", data, size, &err) != STATUS_OK)
        abort();
}

static int create(const char *folder, const char *name, struct path *path)
{
    struct error err;
    if (path_join(path, folder, name, &err) != STATUS_OK)
        abort();
    const int fd = open(path->text, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);
    if (fd < 0)
        abort();
    return fd;
}

struct path input_write(const char *folder, const char *name, struct input content)
{
    struct path path;
    const int fd = create(folder, name, &path);
    write_all(fd, content.data, content.size);
    close(fd);
    return path;
}

struct path input_write_gguf(const char *folder, struct input input)
{
    struct path path;
    const int fd = create(folder, "model.gguf", &path);
    if (input.size > 0) {
        write_all(fd, input.data + 1, input.size - 1);
        uint8_t weights[PADDING_UNIT_BYTES];
        memset(weights, PADDING_BYTE, sizeof weights);
        for (uint32_t unit = 0; unit < (uint8_t)input.data[0] % PADDING_UNITS; unit++)
            write_all(fd, weights, sizeof weights);
    }
    close(fd);
    return path;
}
