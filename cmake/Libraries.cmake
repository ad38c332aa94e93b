# shoal_library(NAME SOURCES ... LINKS ...) makes this folder the library shoal_NAME.
# Its headers are reachable as "NAME/file.h" only through a link that the library exports,
# so an include that points up the folder order does not compile.
function(shoal_library name)
  cmake_parse_arguments(arg "" "" "SOURCES;LINKS" ${ARGN})
  set(exported ${PROJECT_BINARY_DIR}/include/${name})
  file(MAKE_DIRECTORY ${exported})
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR} ${exported}/${name} SYMBOLIC)
  add_library(shoal_${name} STATIC ${arg_SOURCES})
  target_include_directories(shoal_${name} PUBLIC ${exported})
  target_link_libraries(shoal_${name} PUBLIC ${arg_LINKS})
endfunction()
