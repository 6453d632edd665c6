//! Lists by name.

/// The list under `key`, in a map that keeps its order.
pub fn entry<T>(lists: &mut Vec<(String, Vec<T>)>, key: String) -> &mut Vec<T> {
    let place = lists.iter().position(|list| list.0 == key).unwrap_or(lists.len());
    if place == lists.len() {
        lists.push((key, Vec::new()));
    }
    &mut lists[place].1
}
