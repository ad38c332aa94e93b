file(GLOB sources CONFIGURE_DEPENDS *.c)
shoal_library(engine SOURCES ${sources} LINKS shoal_kvstore shoal_model PkgConfig::XXHASH)
