/* fixture.h: a small model for the coordinator's tests, with one token for each byte. */
#pragma once

#include "coordinator/served_model.h"

#define FIXTURE_FOLDER SOURCE_DIR "/tests/data/models/llama3"

enum {
    FIXTURE_VOCAB_SIZE = 265,
    FIXTURE_END_TOKEN = 264,
    FIXTURE_CONTEXT = 2000,
};

struct fixture {
    struct tokenizer *tokenizer;
    struct model_config config;
    struct served_model model;
};

void fixture_open(struct fixture *fixture);
void fixture_close(struct fixture *fixture);

uint32_t fixture_byte_token(const struct fixture *fixture, char byte);
