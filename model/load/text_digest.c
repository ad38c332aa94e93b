/* text_digest.c: one SHA-256 over the config and tokenizer files, or over GGUF headers. */
#include "model/load/text_digest.h"

#include <endian.h>
#include <string.h>
#include <unistd.h>

#include "base/gguf.h"
#include "base/gguf_path.h"
#include "base/macros.h"
#include "base/size.h"

#define MAX_FILE_BYTES (256 * MIB)
#define CHUNK_BYTES (64 * KIB)

/* As sha256_field() of the whole file, whose buffer would cost more than its hash. */
static enum status add_contents(struct sha256 *hash, int fd, const char *path, uint64_t size_bytes,
                                struct error *err)
{
    if (size_bytes > MAX_FILE_BYTES)
        return error_set(err, STATUS_EXHAUSTED, "%s is larger than the limit of %s", path,
                         size_format(MAX_FILE_BYTES).text);
    uint64_t prefix = htole64(size_bytes);
    sha256_update(hash, &prefix, sizeof prefix);
    for (uint64_t at = 0; at < size_bytes; at += CHUNK_BYTES) {
        uint8_t chunk[CHUNK_BYTES];
        size_t count = MIN_OF(size_bytes - at, sizeof chunk);
        TRY(file_read_at(fd, path, at, chunk, count, err));
        sha256_update(hash, chunk, count);
    }
    return STATUS_OK;
}

/* An absent file adds an empty field. */
static enum status add_file(struct sha256 *hash, const char *folder, const char *name,
                            struct error *err)
{
    struct path path;
    int fd = -1;
    uint64_t size_bytes = 0;
    TRY(path_join(&path, folder, name, err));
    enum status status = file_open_regular(path.text, &fd, &size_bytes, err);
    if (status == STATUS_NOT_FOUND) {
        sha256_field(hash, "", 0);
        return STATUS_OK;
    }
    TRY(status);
    status = add_contents(hash, fd, path.text, size_bytes, err);
    close(fd);
    return status;
}

static enum status add_folder(struct sha256 *hash, const char *folder, struct error *err)
{
    static const char *const names[] = {"config.json", "tokenizer.json", "tokenizer_config.json"};
    for (size_t i = 0; i < COUNT_OF(names); i++)
        TRY(add_file(hash, folder, names[i], err));
    return STATUS_OK;
}

/* Of every part, since the config also follows from which tensors there are. */
static enum status add_headers(struct sha256 *hash, const char *model, struct error *err)
{
    struct path first;
    struct gguf_name name;
    TRY(gguf_first_part(model, &first, err));
    (void)gguf_name_parse(first.text, &name);
    for (uint32_t part = 1; part <= name.part_count; part++) {
        struct path path;
        struct gguf *file = NULL;
        TRY(gguf_part_path(first.text, part, &path, err));
        TRY(gguf_open(path.text, &file, err));
        sha256_field(hash, file->header, file->header_bytes);
        gguf_close(file);
    }
    return STATUS_OK;
}

enum status text_digest_compute(const char *model, char hex[SHA256_HEX_BYTES], struct error *err)
{
    static const char domain[] = "shoal text digest 1";
    struct sha256 hash;
    sha256_init(&hash);
    sha256_field(&hash, domain, strlen(domain));
    TRY(gguf_path_is_model(model) ? add_headers(&hash, model, err) : add_folder(&hash, model, err));
    uint8_t digest[SHA256_BYTES];
    sha256_final(&hash, digest);
    hex_encode(digest, sizeof digest, hex);
    return STATUS_OK;
}

enum status text_digest_check(const char *model, const char *expected, struct error *err)
{
    char hex[SHA256_HEX_BYTES];
    TRY(text_digest_compute(model, hex, err));
    if (strcmp(hex, expected) != 0)
        return error_set(err, STATUS_PRECONDITION,
                         "the config or tokenizer in %s is not the one that the model was added "
                         "with; give every host the same files, or run `shoal model add` again",
                         model);
    return STATUS_OK;
}
