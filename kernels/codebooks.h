/* codebooks.h: the levels of the 4-bit layouts whose steps are uneven. Their formats fix them. */
#pragma once

/* Lists, so that a GPU can have them in memory of its own. */
#define IQ4_LEVELS -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113

#define NF4_LEVELS                                                                            \
    -1.0F, -0.6961928F, -0.52507305F, -0.3949175F, -0.28444138F, -0.18477343F, -0.091050036F, \
        0.0F, 0.0795803F, 0.1609302F, 0.2461123F, 0.33791524F, 0.44070983F, 0.562617F,        \
        0.72295684F, 1.0F

#define FP4_LEVELS                                                                      \
    0.0F, 0.0052083335F, 0.6666667F, 1.0F, 0.33333334F, 0.5F, 0.16666667F, 0.25F, 0.0F, \
        -0.0052083335F, -0.6666667F, -1.0F, -0.33333334F, -0.5F, -0.16666667F, -0.25F

enum {
    CODEBOOK_SIZE = 16
};
