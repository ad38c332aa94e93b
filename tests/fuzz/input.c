/* input.c: see input.h. */
#include "input.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/macros.h"

struct input input_take_part(struct input *input)
{
    const struct input part = {input->data, strnlen(input->data, input->size)};
    const size_t taken = MIN_OF(part.size + 1, input->size);
    *input = (struct input){input->data + taken, input->size - taken};
    return part;
}

struct path input_write(const char *folder, const char *name, struct input content,
                        uint64_t zero_bytes)
{
    struct path path;
    struct error err;
    if (path_join(&path, folder, name, &err) != STATUS_OK)
        abort();
    const int fd = open(path.text, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);
    if (fd < 0 || file_write_fd(fd, path.text, content.data, content.size, &err) != STATUS_OK ||
        ftruncate(fd, (off_t)(content.size + zero_bytes)) != 0)
        abort();
    close(fd);
    return path;
}
