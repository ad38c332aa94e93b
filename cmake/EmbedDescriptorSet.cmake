# cmake -DINPUT=set.bin -DOUTPUT=set.c -P EmbedDescriptorSet.cmake
# Defines what proto/descriptor_set.h declares.
file(READ ${INPUT} hex HEX)
string(REGEX REPLACE "(..)" "0x\\1,\n" bytes "${hex}")
file(WRITE ${OUTPUT} "#include \"proto/descriptor_set.h\"
const uint8_t proto_descriptor_set[] = {
${bytes}};
const size_t proto_descriptor_set_bytes = sizeof proto_descriptor_set;
")
