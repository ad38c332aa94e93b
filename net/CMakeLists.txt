file(GLOB sources CONFIGURE_DEPENDS *.c)
shoal_library(net SOURCES ${sources} LINKS shoal_base PkgConfig::CURL)
