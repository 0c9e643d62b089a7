#pragma once

#include <functional>
#include <string>

namespace plait::compiler {

/// What `build` returned when it last ran for this key with this very compiler, or else now. An
/// entry appears whole or not at all, so processes may share the folder. One that is damaged is
/// built again, and a folder that is not named or cannot be written keeps nothing.
std::string cached(const std::string& folder, const std::string& key,
                   const std::function<std::string()>& build);

}  // namespace plait::compiler
