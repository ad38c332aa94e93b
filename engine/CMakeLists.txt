file(GLOB sources CONFIGURE_DEPENDS *.c)
shoal_library(engine SOURCES ${sources} LINKS shoal_base shoal_model)
