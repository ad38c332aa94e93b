/* test_fingerprint.c: what a fingerprint depends on, and when files are hashed. */
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/macros.h"
#include "base/sha256.h"
#include "folders.h"
#include "model/load/file_digest.h"

#define WEIGHTS "model/model.safetensors"
#define SOME_DIGEST "0123456789abcdef0123456789abcdef0123456789abcdef0123456789abcdef"

static const struct model_options plain = {.cache_dir = "cache"};

struct hex {
    char text[SHA256_HEX_BYTES];
};

static struct hex fingerprint_of(const char *folder, struct model_options options)
{
    struct hex hex;
    struct model *model = open_model(folder, options);
    hex_encode(model->fingerprint, sizeof model->fingerprint, hex.text);
    model_close(model);
    return hex;
}

static struct hex digest_of(const char *path)
{
    struct hex hex;
    struct error err;
    int fd = open(path, O_RDONLY);
    assert_ok(file_digest(fd, path, &plain, hex.text, &err), err);
    close(fd);
    return hex;
}

static struct hex true_digest_of(const char *path)
{
    struct bytes content;
    struct error err;
    struct sha256 hash;
    uint8_t digest[SHA256_BYTES];
    struct hex hex;
    assert_ok(file_read(path, GIB, &content, &err), err);
    sha256_init(&hash);
    sha256_update(&hash, content.data, content.size);
    sha256_final(&hash, digest);
    hex_encode(digest, sizeof digest, hex.text);
    bytes_free(&content);
    return hex;
}

static bool same(struct hex a, struct hex b)
{
    return strcmp(a.text, b.text) == 0;
}

/* In place, and with the modification time put back, as some copying tools do. */
static void change_last_weight(const char *path)
{
    struct stat info;
    int fd = open(path, O_WRONLY);
    ck_assert_int_eq(fstat(fd, &info), 0);
    ck_assert_int_eq(pwrite(fd, &(float){0.25F}, 4, info.st_size - 4), 4);
    ck_assert_int_eq(futimens(fd, (struct timespec[]){info.st_atim, info.st_mtim}), 0);
    close(fd);
}

/* A file written moments ago gets no record yet. */
static struct path await_record(const char *path)
{
    struct path record;
    while (find_files("cache/digests/*", &record) == 0)
        digest_of(path);
    return record;
}

static void move_into_hub_blob(const char *digest)
{
    struct path blob;
    struct error err;
    assert_ok(path_format(&blob, &err, "model/../blobs/%s", digest), err);
    assert_ok(file_make_folders("blobs", &err), err);
    ck_assert_int_eq(rename(WEIGHTS, blob.text), 0);
    ck_assert_int_eq(symlink(blob.text + strlen("model/"), WEIGHTS), 0);
}

START_TEST(fingerprint_follows_contents_recipe_and_kv_type_alone)
{
    copy_tiny_model("llama", "model");
    write_text("model/generation_config.json", "{\"do_sample\": true}");
    struct hex seen[9];
    size_t count = 0;
    seen[count++] = fingerprint_of("model", plain);
    ck_assert(same(seen[0], fingerprint_of(tiny_model("llama").text, plain)));
    seen[count++] = fingerprint_of("model", (struct model_options){.kv_type = KV_Q8});
    seen[count++] = fingerprint_of("model", (struct model_options){.kv_type = KV_Q4});
    ck_assert_uint_eq(find_files("cache/packs/*.pack", NULL), 1);

    struct model_options options = {.quantise = true, .quant.recipe = RECIPE_Q8_0};
    seen[count++] = fingerprint_of("model", options);
    options.quant.recipe = RECIPE_Q4_0;
    seen[count++] = fingerprint_of("model", options);
    write_text("model/tokenizer.json", "{}");
    seen[count++] = fingerprint_of("model", plain);
    write_text("model/tokenizer_config.json", "{}");
    seen[count++] = fingerprint_of("model", plain);
    change_last_weight(WEIGHTS);
    seen[count++] = fingerprint_of("model", plain);
    FILE *config = fopen("model/config.json", "a");
    fputs("\n", config);
    fclose(config);
    seen[count++] = fingerprint_of("model", plain);
    for (size_t i = 0; i < count; i++)
        for (size_t j = 0; j < i; j++)
            ck_assert(!same(seen[i], seen[j]));
}
END_TEST

START_TEST(hub_snapshot_and_plain_copy_agree)
{
    write_large_model("model", 1);
    struct hex copy = fingerprint_of("model", plain);
    move_into_hub_blob(true_digest_of(WEIGHTS).text);
    ck_assert(same(copy, fingerprint_of("model", plain)));
}
END_TEST

START_TEST(record_spares_hashing_until_the_file_changes)
{
    write_large_model("model", 1);
    struct path record = await_record(WEIGHTS);
    ck_assert(same(digest_of(WEIGHTS), true_digest_of(WEIGHTS)));

    FILE *file = fopen(record.text, "r+");
    fseek(file, -(long)strlen(SOME_DIGEST), SEEK_END);
    fputs(SOME_DIGEST, file);
    fclose(file);
    ck_assert(same(digest_of(WEIGHTS), (struct hex){SOME_DIGEST}));

    change_last_weight(WEIGHTS);
    ck_assert(same(digest_of(WEIGHTS), true_digest_of(WEIGHTS)));
    write_text(record.text, "damaged");
    ck_assert(same(digest_of(WEIGHTS), true_digest_of(WEIGHTS)));
}
END_TEST

START_TEST(damaged_blob_does_not_lend_its_pack_to_the_sound_one)
{
    write_large_model("sound", 1);
    write_large_model("model", 1);
    move_into_hub_blob(true_digest_of(WEIGHTS).text);
    change_last_weight(WEIGHTS);
    ck_assert(!same(fingerprint_of("model", plain), fingerprint_of("sound", plain)));
    ck_assert_uint_eq(find_files("cache/packs/*.pack", NULL), 2);
}
END_TEST

SUITE(fingerprint)
{
    use_scratch_folder(tests);
    tcase_add_test(tests, fingerprint_follows_contents_recipe_and_kv_type_alone);
    tcase_add_test(tests, hub_snapshot_and_plain_copy_agree);
    tcase_add_test(tests, record_spares_hashing_until_the_file_changes);
    tcase_add_test(tests, damaged_blob_does_not_lend_its_pack_to_the_sound_one);
}
