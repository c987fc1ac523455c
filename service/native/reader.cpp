// Bodies in JSON and in msgpack.
#include "document.h"

namespace serrate {

void read_body(const Model& model, std::string_view body, bool json, Columns& out) {
    json ? DocumentReader(model, Json(body), out).read() : DocumentReader(model, Msgpack(body), out).read();
}

}  // namespace serrate
