#pragma once

#include <sstream>
#include <stdexcept>

namespace emulator {

/* What ends a kernel: something that a GPU forbids, or that the emulator does not know. */
struct fault : std::runtime_error {
    template <typename... Parts>
    explicit fault(const Parts &...parts) : std::runtime_error(join(parts...)) {
    }

  private:
    template <typename... Parts>
    static std::string join(const Parts &...parts) {
        std::ostringstream text;
        (text << ... << parts);
        return text.str();
    }
};

} // namespace emulator
