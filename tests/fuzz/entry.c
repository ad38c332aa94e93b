/* entry.c: gives libFuzzer the target that FUZZ_TARGET names, with a folder under $TMPDIR,
 * and FUZZ_MUTATE for two changes in three. */
#include <stdio.h>
#include <stdlib.h>

#include "base/file.h"
#include "base/log.h"
#include "base/random.h"
#include "mutate.h"
#include "targets.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);
size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t max_size, unsigned seed);
size_t LLVMFuzzerMutate(uint8_t *data, size_t size, size_t max_size);

/* It is left behind, since a finding ends the process without warning. */
static const char *work_folder(void)
{
    static struct path folder;
    if (folder.text[0] != '\0')
        return folder.text;
    const char *parent = getenv("TMPDIR");
    struct error err;
    if (path_join(&folder, parent != NULL ? parent : "/tmp", "shoal-fuzz-XXXXXX", &err) !=
            STATUS_OK ||
        mkdtemp(folder.text) == NULL) {
        perror("cannot make a folder under $TMPDIR");
        abort();
    }
    log_set_level(LOG_LEVEL_ERROR);
    return folder.text;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct error err;
    const enum status status = FUZZ_TARGET(work_folder(), data, size, &err);
    /* A seed that is refused early would leave the rest of its target unfuzzed, and unnoticed. */
    if (status != STATUS_OK && getenv("FUZZ_MUST_ACCEPT") != NULL) {
        (void)fprintf(stderr, "refused: %s\n", err.message);
        abort();
    }
    return 0;
}

size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t max_size, unsigned seed)
{
    uint64_t random = seed;
    size_t mutated = 0;
    if (size > 0 && size <= max_size && random_below(&random, 3) > 0)
        mutated = FUZZ_MUTATE((char *)data, size, max_size, &random);
    return mutated > 0 ? mutated : LLVMFuzzerMutate(data, size, max_size);
}
