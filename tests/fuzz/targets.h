/* targets.h: what the fuzzers run on each input. A target writes the input into a folder as a
 * model's files, and reads those as a daemon would. A refusal is a pass: only a crash, a leak, a
 * hang or a broken promise is a finding. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "base/error.h"

/* The input is config.json, a NUL, and model.safetensors. If that is a JSON object, it sketches the
 * file as {"NAME": ["DTYPE", [SIZES], "FIRST BYTES IN HEX"]}, so that a mutated shape gets offsets
 * that agree with it. The tensors' other bytes are zeros. */
enum status fuzz_safetensors(const char *folder, const uint8_t *data, size_t size,
                             struct error *err);

/* The input is a byte that counts units of 16 KiB, then a GGUF file that lacks so much of
 * its weights. */
enum status fuzz_gguf(const char *folder, const uint8_t *data, size_t size, struct error *err);

/* The input is tokenizer.json, a NUL, tokenizer_config.json or nothing, a NUL, and a text. */
enum status fuzz_tokenizer(const char *folder, const uint8_t *data, size_t size, struct error *err);

/* The input is that of fuzz_gguf(), and only the tokenizer is read. */
enum status fuzz_gguf_tokenizer(const char *folder, const uint8_t *data, size_t size,
                                struct error *err);
