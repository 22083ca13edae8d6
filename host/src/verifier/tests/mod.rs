mod copies;
mod exhaustive;
mod messages;
mod model;
mod neighbours;
mod schedules;
mod traffic;
