# Compiles the module descriptors and the class for JDK 22, and makes a jar for each classifier from
# what build-jni.cmake has laid out. The jar of a classifier that was not built holds no library.
#   cmake -DJAVA_HOME=FOLDER -DNAME=flashattn-VERSION -DDEPENDENCIES=JARS -P pack-natives.cmake
cmake_minimum_required(VERSION 3.22)
get_filename_component(root "${CMAKE_CURRENT_LIST_DIR}/../.." ABSOLUTE)
file(STRINGS "${root}/scripts/classifiers.txt" classifiers)
set(target "${root}/flashattn-presets/target")
set(work "${target}/modules")

file(REMOVE_RECURSE "${work}")
file(COPY "${root}/flashattn-presets/src/main/module/" DESTINATION "${work}/src/org.flashattn")
set(modules org.flashattn)
foreach(classifier IN LISTS classifiers)
  string(REPLACE "-" "." module "org.flashattn.natives.${classifier}")
  string(REPLACE "." "/" package "${module}")
  file(WRITE "${work}/src/${module}/module-info.java"
    "module ${module} {
       requires org.flashattn;
       provides org.flashattn.presets.NativeJar with ${module}.Jar;
     }")
  file(WRITE "${work}/src/${module}/${package}/Jar.java"
    "package ${module};
     public final class Jar implements org.flashattn.presets.NativeJar {}")
  string(APPEND modules ",${module}")
endforeach()
execute_process(
  COMMAND "${JAVA_HOME}/bin/javac" --release 17 -Xlint:-module -proc:none -d "${work}/out"
          --module-path "${DEPENDENCIES}" --patch-module "org.flashattn=${target}/classes"
          --module-source-path "${work}/src" --module "${modules}"
  COMMAND_ERROR_IS_FATAL ANY)

# At the root of the classes, it would make javac and Surefire treat them as a module in this build.
file(COPY "${work}/out/org.flashattn/module-info.class"
  DESTINATION "${target}/classes/META-INF/versions/17")
file(COPY "${root}/LICENSE" DESTINATION "${target}/classes/META-INF")

# The class for JDK 22 only names MemorySegment, so any JDK can compile it against an empty one.
file(WRITE "${work}/names/java/lang/foreign/MemorySegment.java"
  "package java.lang.foreign; public interface MemorySegment {}")
execute_process(
  COMMAND "${JAVA_HOME}/bin/javac" --release 17 -proc:none -implicit:none
          -d "${target}/classes/META-INF/versions/22" -classpath "${target}/classes"
          -sourcepath "${work}/names"
          "${root}/flashattn-presets/src/main/java22/org/flashattn/SegmentWrapper.java"
  COMMAND_ERROR_IS_FATAL ANY)

foreach(classifier IN LISTS classifiers)
  string(REPLACE "-" "." content "org.flashattn.natives.${classifier}")
  set(content "${work}/out/${content}")
  file(COPY "${root}/LICENSE" DESTINATION "${content}/META-INF")
  file(GLOB libraries "${target}/native/*/org/flashattn/peer/${classifier}")
  if(libraries)
    file(COPY ${libraries} DESTINATION "${content}/org/flashattn/peer")
  endif()
  execute_process(
    COMMAND "${JAVA_HOME}/bin/jar" --create --file "${target}/${NAME}-${classifier}.jar"
            -C "${content}" .
    COMMAND_ERROR_IS_FATAL ANY)
endforeach()
