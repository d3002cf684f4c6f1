<?xml version="1.0" encoding="UTF-8"?>
<project xmlns="http://maven.apache.org/POM/4.0.0"
         xmlns:xsi="http://www.w3.org/2001/XMLSchema-instance"
         xsi:schemaLocation="http://maven.apache.org/POM/4.0.0 https://maven.apache.org/xsd/maven-4.0.0.xsd">
  <modelVersion>4.0.0</modelVersion>

  <parent>
    <groupId>org.flashattn</groupId>
    <artifactId>flashattn-parent</artifactId>
    <version>0.1.0-SNAPSHOT</version>
  </parent>

  <artifactId>flashattn-cpp</artifactId>
  <packaging>pom</packaging>

  <name>flashattn native libraries</name>
  <description>Builds the C library and its plug-ins into target/install</description>

  <build>
    <plugins>
      <plugin>
        <groupId>org.codehaus.mojo</groupId>
        <artifactId>exec-maven-plugin</artifactId>
        <executions>
          <execution>
            <id>cmake</id>
            <phase>compile</phase>
            <goals>
              <goal>exec</goal>
            </goals>
            <configuration>
              <executable>cmake</executable>
              <arguments>
                <argument>-DBACKENDS=${flashattn.backends}</argument>
                <argument>-DRACECHECK=${flashattn.racecheck}</argument>
                <argument>-DSM80_CODE=${flashattn.sm80.code}</argument>
                <argument>-DTOOLCHAIN=${flashattn.toolchain}</argument>
                <argument>-DWERROR=${flashattn.werror}</argument>
                <argument>-DPLATFORM=${flashattn.platform}</argument>
                <argument>-P</argument>
                <argument>${project.basedir}/../scripts/cmake/build-native.cmake</argument>
              </arguments>
            </configuration>
          </execution>
          <execution>
            <id>ctest</id>
            <phase>test</phase>
            <goals>
              <goal>exec</goal>
            </goals>
            <configuration>
              <skip>${skipTests}</skip>
              <executable>cmake</executable>
              <arguments>
                <argument>-DPLATFORM=${flashattn.platform}</argument>
                <argument>-P</argument>
                <argument>${project.basedir}/../scripts/cmake/test-native.cmake</argument>
              </arguments>
            </configuration>
          </execution>
        </executions>
      </plugin>
    </plugins>
  </build>
</project>
