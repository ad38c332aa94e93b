/* unicode_file.c: recognises byte order marks. */
#include "base/unicode_file.h"

#include <errno.h>
#include <iconv.h>
#include <stdint.h>
#include <string.h>

#include "base/file.h"

static bool starts_with(const struct bytes *content, const char *mark)
{
    return content->size >= strlen(mark) && memcmp(content->data, mark, strlen(mark)) == 0;
}

static enum status convert_utf16(const char *name, struct bytes *content, struct error *err)
{
    iconv_t converter = iconv_open("UTF-8", "UTF-16");
    if ((intptr_t)converter == -1)
        return error_errno(err, errno, "cannot convert %s from UTF-16; save it as UTF-8", name);
    struct bytes utf8 = {0};
    size_t room = content->size / 2 * 3;
    if (!bytes_reserve(&utf8, room + 1)) {
        iconv_close(converter);
        return error_no_memory(err);
    }
    char *from = content->data;
    char *to = utf8.data;
    size_t left = content->size;
    size_t result = iconv(converter, &from, &left, &to, &room);
    iconv_close(converter);
    if (result == SIZE_MAX) {
        bytes_free(&utf8);
        return error_set(err, STATUS_INVALID, "%s is not valid UTF-16 at byte %zu", name,
                         content->size - left);
    }
    *to = '\0';
    utf8.size = (size_t)(to - utf8.data);
    bytes_free(content);
    *content = utf8;
    return STATUS_OK;
}

enum status unicode_file_decode(const char *name, struct bytes *content, struct error *err)
{
    static const char utf8_mark[] = "\xef\xbb\xbf";
    if (starts_with(content, "\xff\xfe") || starts_with(content, "\xfe\xff"))
        return convert_utf16(name, content, err);
    if (starts_with(content, utf8_mark)) {
        content->size -= strlen(utf8_mark);
        memmove(content->data, content->data + strlen(utf8_mark), content->size + 1);
    }
    return STATUS_OK;
}

enum status unicode_file_read(const char *path, size_t max_bytes, struct bytes *out,
                              struct error *err)
{
    TRY(file_read(path, max_bytes, out, err));
    enum status status = unicode_file_decode(path, out, err);
    if (status != STATUS_OK)
        bytes_free(out);
    return status;
}
