mod copies;
mod exhaustive;
mod model;
mod neighbours;
mod schedules;
mod traffic;
