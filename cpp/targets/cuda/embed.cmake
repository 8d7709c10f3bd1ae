# Writes OUTPUT, the definition of embedded_files(): the text of FILES under their paths from ROOT.
set(entries "")
foreach(path ${FILES})
  file(READ ${path} text)
  file(RELATIVE_PATH name ${ROOT} ${path})
  string(APPEND entries "    {\"${name}\", R\"embedded(${text})embedded\"},\n")
endforeach()
file(WRITE ${OUTPUT} "#include \"targets/cuda/source.h\"

std::span<const sardonyx::cuda::EmbeddedFile> sardonyx::cuda::embedded_files() {
  static constexpr EmbeddedFile kFiles[] = {
${entries}  };
  return kFiles;
}
")
