file(GLOB sources CONFIGURE_DEPENDS *.c)
shoal_library(text SOURCES ${sources}
              LINKS shoal_base PkgConfig::PCRE2 PkgConfig::UTF8PROC PkgConfig::XXHASH)
