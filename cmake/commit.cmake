# Run at each build with SOURCE and OUTPUT set. It rewrites OUTPUT only when the commit has changed.
execute_process(COMMAND git describe --always --dirty WORKING_DIRECTORY ${SOURCE}
                OUTPUT_VARIABLE commit OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
if(NOT commit MATCHES "^[A-Za-z0-9._/-]+$")
  set(commit unknown)
endif()
file(CONFIGURE OUTPUT ${OUTPUT} CONTENT "const char lks_commit[] = \"${commit}\";\n")
