# The libraries that every build needs, as the interface target lockstep_dependencies.

find_package(MPI REQUIRED COMPONENTS C)
find_package(HDF5 REQUIRED COMPONENTS C)
find_package(OpenMP REQUIRED COMPONENTS C)
find_package(Threads REQUIRED)

add_library(lockstep_dependencies INTERFACE)
target_link_libraries(lockstep_dependencies INTERFACE
  MPI::MPI_C HDF5::HDF5 OpenMP::OpenMP_C Threads::Threads ${CMAKE_DL_LIBS} m)

# Small libraries are linked statically where an archive exists, since compute nodes often lack
# what the build host has. Their symbols stay hidden from the plug-ins that Open MPI loads.
function(lockstep_require library header)
  find_path(${library}_INCLUDE_DIR ${header} REQUIRED)
  find_library(${library}_LIBRARY NAMES lib${library}.a ${library} REQUIRED)
  target_include_directories(lockstep_dependencies SYSTEM INTERFACE ${${library}_INCLUDE_DIR})
  target_link_libraries(lockstep_dependencies INTERFACE ${${library}_LIBRARY})
endfunction()

lockstep_require(event_extra event2/http.h)
lockstep_require(event_core event2/event.h)
lockstep_require(jansson jansson.h)
lockstep_require(pcre2-8 pcre2.h)
lockstep_require(utf8proc utf8proc.h)
lockstep_require(xxhash xxhash.h)
lockstep_require(jpeg jpeglib.h)
lockstep_require(png png.h)
lockstep_require(z zlib.h) # after libpng, which needs it
target_compile_definitions(lockstep_dependencies INTERFACE PCRE2_CODE_UNIT_WIDTH=8)
target_link_options(lockstep_dependencies INTERFACE LINKER:--as-needed)
# Clang's sanitizers are archives too, and the C library must see their malloc.
if(NOT LOCKSTEP_SANITIZE AND NOT LOCKSTEP_FUZZ)
  target_link_options(lockstep_dependencies INTERFACE LINKER:--exclude-libs,ALL)
else() # Open MPI has a libevent of its own
  target_link_options(lockstep_dependencies INTERFACE
    LINKER:--exclude-libs,libevent_core.a LINKER:--exclude-libs,libevent_extra.a)
endif()
