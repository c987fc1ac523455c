// `serrate._native.Splitter`: finds the parts of an HTTP request that came whole, in one read.
// It takes only the strictest spelling. httptools reads every other, and explains what is wrong.
#include <algorithm>
#include <string>
#include <string_view>
#include <vector>

#include "binding.h"

namespace serrate {
namespace {

bool is_token(unsigned char c) { return unsigned((c | 32) - 'a') < 26 || unsigned(c - '0') < 10 || c == '-' || c == '_'; }

bool is_visible(unsigned char c) { return unsigned(c - '!') <= '~' - '!'; }

bool is_printable(unsigned char c) { return c == ' ' || is_visible(c); }

class Splitter {
public:
    Splitter(std::vector<std::string> common, std::vector<std::string> own, size_t most_bytes)
        : common_(std::move(common)), own_(std::move(own)), most_bytes_(most_bytes) {}

    py::object split(const py::bytes& sent) {
        rest_ = sent;
        if (rest_.size() > most_bytes_ || !skip("POST /")) return py::none();
        const std::string_view path = take(is_visible);
        if (!skip(" HTTP/1.1\r\n")) return py::none();
        head_.assign("/").append(path).append("\r\n");
        py::tuple parts(2 + own_.size());
        for (size_t at = 0; at < own_.size(); at++) parts[2 + at] = py::none();
        std::string_view length;
        while (!skip("\r\n")) {
            name_ = take(is_token);
            if (name_.empty() || !skip(": ")) return py::none();
            const std::string_view value = take(is_printable);
            if (value.empty() || value.front() == ' ' || value.back() == ' ' || !skip("\r\n")) return py::none();
            for (char& c : name_) c += 32 * (unsigned(c - 'A') < 26);
            if (name_ == "content-length") {
                if (!length.empty()) return py::none();
                length = value;
            } else if (const auto own = std::find(own_.begin(), own_.end(), name_); own != own_.end()) {
                parts[2 + (own - own_.begin())] = py::bytes(value);
            } else if (std::find(common_.begin(), common_.end(), name_) != common_.end()) {
                head_.append(name_).append(": ").append(value).append("\r\n");
            }
        }
        if (length != std::to_string(rest_.size())) return py::none();
        parts[0] = py::bytes(head_), parts[1] = py::bytes(rest_);
        return std::move(parts);
    }

private:
    bool skip(std::string_view text) {
        return rest_.substr(0, text.size()) == text && (rest_.remove_prefix(text.size()), true);
    }

    template <class Test>
    std::string_view take(Test test) {
        const std::string_view taken = rest_.substr(0, std::find_if_not(rest_.begin(), rest_.end(), test) - rest_.begin());
        return rest_.remove_prefix(taken.size()), taken;
    }

    const std::vector<std::string> common_, own_;
    const size_t most_bytes_;
    std::string_view rest_;    // of the request in hand. The GIL keeps other threads out.
    std::string head_, name_;  // kept for their memory
};

}  // namespace

void bind_splitter(py::module_& module) {
    py::class_<Splitter>(module, "Splitter")
        .def(py::init<std::vector<std::string>, std::vector<std::string>, size_t>())
        .def("split", &Splitter::split);
}

}  // namespace serrate
